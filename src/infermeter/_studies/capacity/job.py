"""`capacity`: the highest load that meets every rule of an SLO."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from typing import cast

from msgspec import structs

from infermeter._metrics.diagnosis import causes, diagnose, mark_knees, quota_share
from infermeter._metrics.diagnosis_words import brief, rate_key, throughput
from infermeter._metrics.repeats import gather
from infermeter._metrics.values import FROM_THE_PLAN
from infermeter._model.capacity import QUEUE, Capacity, Limit, Search, Trial, parse_search
from infermeter._model.errors import InputError
from infermeter._model.figures import DISTRIBUTIONS
from infermeter._model.flags import CapacityFlags
from infermeter._model.load import Load, parse_extent
from infermeter._model.note import Note
from infermeter._model.progress import Listener
from infermeter._model.result import Point
from infermeter._model.slo import ERRORS, Slo, parse_rule, parse_slo
from infermeter._model.spec import Spec
from infermeter._model.sweep import parse_budget
from infermeter._model.target import parse_target
from infermeter._model.telemetry import parse_telemetry
from infermeter._model.workload import WorkloadFlags, parse_workloads
from infermeter._studies.capacity.search import answer, next_level
from infermeter._studies.capacity.trial import describe, is_floor, judge
from infermeter._studies.like import apply_like
from infermeter._studies.measuring.bench import Bench
from infermeter._studies.measuring.budget import check_warmup
from infermeter._studies.measuring.session import Saved, Session
from infermeter._studies.measuring.sweep import Course, require_alive

_FEWEST_WAVES = 3  # a shorter measurement ends before the load has built up
_USUAL_WAVES = 8
_SEES_A_QUEUE = (*FROM_THE_PLAN, "wait_ms", "audio_rtf")
_IMPLIED = "errors<1%"
_VERDICTS = {True: "passes", False: "fails", None: "cannot be judged"}
_BOUNDS: dict[Limit, str] = {
    "max_level": "It is the highest level allowed, so the capacity may be higher.",
    "quota": "Above it a quota refuses requests, so the server's own capacity may be higher.",
    "saturated": "Throughput had stopped growing, and no rule notices a queue: add one on ttft or e2e.",
    "stopped": "The search ended early, so the capacity may differ.",
}


def capacity(url: str, flags: CapacityFlags, listener: Listener) -> Saved:
    target, telemetry, budget = parse_target(url, flags), parse_telemetry(flags), parse_budget(flags)
    (load, search), slo = parse_search(flags), _parse_slo(flags)
    # The search sets the load, so --like gives only the lengths and the prefix hits.
    workloads = parse_workloads(cast(WorkloadFlags, apply_like({**flags, load.shape: load.level})), target.api)
    if len(workloads) > 1 or "trace" in flags:
        what = "--trace sets its own load" if "trace" in flags else "A capacity holds for one workload"
        raise InputError(f"{what}. To see several speeds or lengths, sweep them with `infermeter run` and --slo.")
    with Session("capacity", [url], flags, listener) as session:
        spec = Spec(load=load, workload=workloads[0], extent=parse_extent(flags), slo=slo, seed=session.seed)
        check_warmup(budget, spec)
        bench = Bench(session, target, telemetry, workloads)
        bench.check([load])
        return seek(Course(bench, budget), spec, search)


def seek(course: Course, spec: Spec, search: Search, swept: Sequence[float] = (), deadline: float = math.inf) -> Saved:
    """Runs the search and saves its result. The `swept` levels are measured first, each to its end.

    No further level is begun after `deadline`, on the monotonic clock.
    """
    trials: list[Trial] = []
    measured: list[Point] = []

    def attempt(level: float, *, abandon: bool) -> None:
        repeat = sum(trial.level == level for trial in trials)
        passed = [point for point, trial in zip(measured, trials, strict=True) if trial.met]
        sized = at_level(structs.replace(spec, repeat=repeat), level, passed)
        point = course.measure(sized, spec.slo if abandon else None, shorten=False)
        require_alive(point)
        measured.append(point)
        trials.append(trial := judge(point))
        course.session.listener.say(": ".join(filter(None, [f"{point.load} {_VERDICTS[trial.met]}", trial.reason])))

    with course.running():
        for first in swept:
            attempt(first, abandon=False)
        while (level := next_level(trials, search)) is not None and time.monotonic() < deadline:
            if (narrowed := _narrowed(search, level, spec.slo, trials, measured)) != search:
                search = narrowed
            else:
                attempt(level, abandon=True)

    found = structs.replace(answer(trials, search), shape=spec.load.shape)
    # A measurement that could not be judged gives way to those that were made in its place.
    judged = {trial.level for trial in trials if trial.met is not None}
    every = itertools.zip_longest((point for _, point in course.session.measured), (trial.met for trial in trials))
    kept = [point for point, met in every if met is not None or _level(point) not in judged]
    points = mark_knees(sorted((_as_tried(point, found) for point in gather(kept)), key=_level))
    found, verdict = _concluded(found, spec, points, saturated=_saturated(spec.slo, trials, measured))
    findings = [verdict, *_worst_client(points, found), *(diagnose if swept else causes)(points)]
    return course.finish(points=points, capacity=found, findings=findings)


def at_level(spec: Spec, level: float, passed: Sequence[Point]) -> Spec:
    """The spec at this level, lengthened where it would end before the load has built up."""
    load, extent = structs.replace(spec.load, level=level), spec.extent
    latencies_s = [value / 1e3 for point in passed if (value := point.figure("e2e_ms.p50"))] or [0.0]
    if extent.requests:
        wave = level if load.shape != "rate" else level * min(latencies_s)
        extent = structs.replace(extent, requests=max(extent.requests, math.ceil(_FEWEST_WAVES * wave)))
    elif not extent.duration_s:
        extent = extent.settled(load)
        seconds = max(extent.duration_s or 0, math.ceil(_USUAL_WAVES * max(latencies_s)))
        # A queue that grows slowly needs time to show.
        extent = structs.replace(extent, duration_s=seconds * (2 if spec.repeat and load.rate else 1))
    return structs.replace(spec, load=load, extent=extent)


def _parse_slo(flags: CapacityFlags) -> Slo:
    slo = parse_slo(flags)
    if all(is_floor(rule) for rule in slo.rules):
        raise InputError("capacity needs an --slo that more load would break, such as --slo 'ttft.p95<500ms'.")
    # A mean or a rate covers only the requests that succeeded, so a server that sheds load would always pass.
    counting = (r.metric == ERRORS or (r.metric in DISTRIBUTIONS and r.statistic != "mean") for r in slo.rules)
    return slo if any(counting) else structs.replace(slo, rules=(*slo.rules, parse_rule(_IMPLIED)))


def _level(point: Point) -> float:
    return point.load.level or 0


def _narrowed(search: Search, level: float, slo: Slo, trials: list[Trial], measured: list[Point]) -> Search:
    """The search without the levels that could tell nothing new."""
    if not measured:
        return search
    lightest, heaviest = min(measured, key=_level), max(measured, key=_level)
    alone = (lightest.figure("peak_concurrency") or 0) <= 1 and not quota_share(lightest)
    if level < _level(lightest) and (alone or not lightest.requests.ok):
        return structs.replace(search, lowest=_level(lightest))
    if level > _level(heaviest) and _saturated(slo, trials, measured):
        return structs.replace(search, highest=_level(heaviest))
    return search


def _saturated(slo: Slo, trials: list[Trial], measured: list[Point]) -> bool:
    """Whether eight times the load only made a queue that no rule would ever notice."""
    if any(rule.metric in _SEES_A_QUEUE for rule in slo.rules) or not all(trial.met for trial in trials):
        return False
    if all(rule.metric == ERRORS for rule in slo.rules) or not measured:
        return False
    top = max(measured, key=_level)
    lighter = [point.figure("request_rps") or 0 for point in measured if 8 * _level(point) <= _level(top)]
    return (top.figure("request_rps") or 0) < 1.1 * max(lighter, default=0)


def _as_tried(point: Point, found: Capacity) -> Point:
    """The point with the search's verdict, which also counts a growing queue and each repeat on its own."""
    trials = [trial for trial in found.trials if trial.level == point.load.level]
    if not point.slo or not trials or point.cohort not in ("default", "all"):
        return point
    failed = [trial for trial in trials if trial.met is False]
    if failed and _level(point) > (found.level or 0):
        notes = [Note("queue_growing", f"{_sentence(failed[-1].reason)}.")] if QUEUE in failed[-1].broke else []
        return structs.replace(point, slo=structs.replace(point.slo, met=False), warnings=point.warnings + notes)
    if point.slo.met is None and trials[-1].met and all(rule.met for rule in point.slo.rules):
        return structs.replace(point, slo=structs.replace(point.slo, met=True))
    return point


def _concluded(found: Capacity, spec: Spec, points: list[Point], *, saturated: bool) -> tuple[Capacity, Note]:
    at = {_level(point): point for point in reversed(points)}
    rules = " and ".join(rule.text for rule in spec.slo.rules)
    above = ""
    if found.failing_level is not None:
        tried = [trial for trial in found.trials if trial.level == found.failing_level and not trial.met]
        last = max(reversed(tried), key=lambda trial: trial.met is False)
        above = f"The level {last.level:,g} {_VERDICTS[last.met]}: {last.reason}."
        errors = at[last.level].errors
        if found.limit == "slo" and 2 * errors.get("http_429", 0) > sum(errors.values()):
            found = structs.replace(found, limit="quota")
    if found.limit == "max_level" and saturated:
        found = structs.replace(found, limit="saturated")
    if found.level is None:
        return found, Note("no_capacity", f"No load was found that meets {rules}. {above}".strip())
    best = at[found.level]
    if short := [describe(rule) for rule in (best.slo.rules if best.slo else ()) if _unmet_floor(rule.rule, rule.met)]:
        message = f"No load meets {rules}. {_sentence(str(best.load))} is the most within the other rules, but there "
        return structs.replace(found, level=None), Note("no_capacity", f"{message}{'; '.join(short)}.")
    rates = " and ".join(throughput(best, key) for key in dict.fromkeys(["request_rps", rate_key([best])]))
    failed = f"; {best.requests.failed:,} requests failed" if best.requests.failed else ""
    opening = f"Capacity: {'' if found.limit == 'slo' else 'at least '}{_in_words(best.load)} within {rules}"
    opening += f" ({'confirmed' if found.confirmed else 'not confirmed'}), serving {rates}{failed}."
    if best.valid is False:
        opening += " The client read late there, which can only have made the server look slower."
    return found, Note("capacity", " ".join(filter(None, [opening, above, _BOUNDS.get(found.limit)])))


def _unmet_floor(rule: str, met: bool | None) -> bool:
    return not met and is_floor(parse_rule(rule))


def _worst_client(points: list[Point], found: Capacity) -> Iterator[Note]:
    worst = next((point.worst_client for point in points if point.load.level == found.level), None)
    if worst and worst["e2e_ms"]:
        yield Note(
            "worst_client",
            f"The worst client, number {worst['client']}, had an end-to-end p95 of {brief(worst['e2e_ms']['p95'])} ms "
            f"with its waits, and {worst['failed']:,} of its {worst['requests']:,} requests failed.",
        )


def _in_words(load: Load) -> str:
    if load.shape == "clients":
        return f"{load.level:,} client{'s' * (load.level != 1)} at {load.client_rate:g} requests/s each"
    return f"{load.level:,g} requests/s" if load.shape == "rate" else str(load)


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:]
