"""`compare`: what changed between two results, and whether it is more than the noise between runs."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean, geometric_mean
from typing import Any

import msgspec

from infermeter._metrics.diagnosis_words import label
from infermeter._metrics.repeats import failed_share
from infermeter._metrics.slo import all_met
from infermeter._metrics.statistics import as_change, shift
from infermeter._model.comparison import Change, Comparison, Gate, PointComparison, Side, Verdict
from infermeter._model.figures import FIGURES
from infermeter._model.note import Note
from infermeter._model.result import Point, Result
from infermeter._model.slo import ERRORS
from infermeter._studies.compare.gates import Bound, errors_rose, judge_shift, parse_bound

_RATES = ("output_tps", "audio_throughput", "inputs_per_s", "request_rps")
_LATENCIES = ("ttft_ms", "tpot_ms", "itl_ms", "e2e_ms", "audio_ttfp_ms", "audio_rtf")
_LENGTH_TOLERANCE = 0.1
_NAMED = 3
# What tells points apart, beside their level.
_TRAITS: dict[str, Callable[[Point], dict[str, Any]]] = {
    "cohort": lambda point: {"cohort": point.cohort},
    "config": lambda point: point.config,
    "workload": lambda point: point.workload,
}


def compare(
    base: Result, new: Result, fail_on: Sequence[str] = (), names: tuple[str, str] = ("base", "new")
) -> Comparison:
    bounds = [parse_bound(text) for text in fail_on]
    pairs, only_base, only_new = _match(base.points, new.points)
    warnings, points = list(_result_differences(base, new)), []
    for name, before, after in pairs:
        own = list(_point_differences(before, after))
        warnings += [Note(note.code, f"At {name}, {note.message}") for note in own]
        blocked = "kinds_differ" if base.kind != new.kind else next((note.code for note in own), None)
        points.append(_compare_point(name, before, after, bounds, blocked))
    if any(point.base_repeats == point.new_repeats == 1 for point in points):
        message = "One run on each side cannot tell a change from noise. Measure both with --repeats 3 or more."
        warnings.append(Note("single_runs", message))
    matched = None if only_base or only_new or not pairs else True
    gates = [gate for point in points for gate in point.gates]
    return Comparison(
        base=_side(names[0], base),
        new=_side(names[1], new),
        findings=[*_findings(points, len(only_base) + len(only_new)), *_capacities(base, new)],
        warnings=_without_echoes(warnings),
        points=points,
        only_in_base=only_base,
        only_in_new=only_new,
        rules=[bound.text for bound in bounds],
        passed=all_met([matched, *(gate.passed for gate in gates)]),
    )


def runs(point: Point, key: str) -> list[float]:
    """The figure in each sound repeat. An imported sweep of two or three repeats gives them as its range and median."""
    whole = [repeat for repeat in point.repeats if repeat.complete and repeat.valid is not False]
    values = [repeat.figure(key) for repeat in whole or [point]]
    if not point.repeats and (spread := point.spread.get(key)) and point.client.get("repeats") in (2, 3):
        values = [spread.min, spread.max, *values][: point.client["repeats"]]
    return [value for value in values if value is not None and math.isfinite(value)]


def _side(name: str, result: Result) -> Side:
    model, url = (value and str(value) for value in map(result.target.get, ("model", "url")))
    return Side(name=name, kind=result.kind, created=result.created, model=model, url=url)


def _match(base: list[Point], new: list[Point]) -> tuple[list[tuple[str, Point, Point]], list[str], list[str]]:
    """By load, and by whatever else varies within a side. What differs only between the sides is the change itself."""
    varying = [
        (trait, key)
        for trait, of in _TRAITS.items()
        for key in dict.fromkeys(key for point in (*base, *new) for key in of(point))
        if any(len({_text(of(point).get(key)) for point in side}) > 1 for side in (base, new))
    ]

    def named(points: list[Point]) -> dict[str, Point]:
        seen: Counter[str] = Counter()
        found = {}
        for point in points:
            traits = [(key, _TRAITS[trait](point).get(key)) for trait, key in varying]
            name = ", ".join(
                [*(f"{key}={_text(value)}" for key, value in traits if value is not None), str(point.load)]
            )
            seen[name] += 1
            found[name if seen[name] == 1 else f"{name} (no. {seen[name]})"] = point
        return found

    before, after = named(base), named(new)
    pairs = [(name, point, after[name]) for name, point in before.items() if name in after]
    return pairs, [name for name in before if name not in after], [name for name in after if name not in before]


def _text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _result_differences(base: Result, new: Result) -> Iterator[Note]:
    if base.kind != new.kind:
        message = f"The kinds differ: the base is {base.kind} and the new result {new.kind}, so neither is ranked."
        yield Note("kinds_differ", message)
    for key in ("model", "api"):
        if None not in (values := [side.target.get(key) for side in (base, new)]) and values[0] != values[1]:
            yield Note("targets_differ", f"The {key} differs: {values[0]} against {values[1]}.")
    for name, side in {"base": base, "new": new}.items():
        if not side.points:
            yield Note("no_points", f"The {name} result is {side.kind} and has no load levels to match.")
        elif not side.complete:
            yield Note("partial", f"The {name} result is partial: its job ended early.")


def _point_differences(base: Point, new: Point) -> Iterator[Note]:
    """Whatever keeps a change from being laid at the server's door."""
    asked = [{"cohort": point.cohort, **msgspec.structs.asdict(point.load), **point.workload} for point in (base, new)]
    # Our own points leave out only what they do not use; an imported one may just not say.
    stated = all(point.valid is not None for point in (base, new))
    unlike = [
        f"{key} {_text(values[0])} against {_text(values[1])}".replace("null", "none")
        for key in asked[0] | asked[1]
        if (values := [side.get(key) for side in asked])[0] != values[1] and (stated or None not in values)
    ]
    if unlike := unlike or list(_length_differences(base, new)):
        yield Note("workloads_differ", f"the workloads differ ({'; '.join(unlike)}), so the figures are not ranked.")
    for name, point in {"base": base, "new": new}.items():
        if all(repeat.valid is False for repeat in point.repeats or [point]):
            yield Note("invalid", f"the {name} result is invalid: its figures describe the client, not the server.")
        elif not any(repeat.complete and repeat.valid is not False for repeat in point.repeats or [point]):
            yield Note("cut_short", f"the {name} measurement was cut short.")


def _length_differences(base: Point, new: Point) -> Iterator[str]:
    for name in ("input_tokens", "output_tokens"):
        before, after = (point.figure(f"{name}.mean") for point in (base, new))
        if before and after:
            errors = ((p.figure(f"{name}.std") or 0) / math.sqrt(p.figure(f"{name}.n") or 1) for p in (base, new))
            if abs(after - before) > max(_LENGTH_TOLERANCE * before, 3 * math.hypot(*errors)):
                yield f"mean {name} {before:,.0f} against {after:,.0f}"


def _compare_point(name: str, base: Point, new: Point, bounds: list[Bound], blocked: str | None) -> PointComparison:
    keys = [*_usual_keys(base, new), *(bound.key for bound in bounds if bound.key != ERRORS)]
    changes = [_change(key, base, new, ranked=not blocked) for key in dict.fromkeys(keys)]
    changes.append(errors := _errors(base, new, ranked=blocked != "kinds_differ"))
    gates = [_gate(bound, base, new, blocked) for bound in bounds]
    if bounds and errors.verdict == "worse" and all(bound.key != ERRORS for bound in bounds):
        gates.append(_gate(Bound("errors rose", ERRORS, True, 0.0), base, new, blocked))
    repeats = [max((len(runs(point, key)) for key in keys), default=0) or 1 for point in (base, new)]
    return PointComparison(
        name=name,
        load=new.load,
        cohort=new.cohort,
        config=new.config,
        workload=new.workload,
        base_repeats=repeats[0],
        new_repeats=repeats[1],
        changes=changes,
        gates=gates,
    )


def _usual_keys(*points: Point) -> Iterator[str]:
    def shared(*keys: str) -> list[str]:
        return [key for key in keys if all(point.figure(key) is not None for point in points)]

    yield from shared(*_RATES)
    for name in _LATENCIES:
        yield from shared(f"{name}.p50", f"{name}.mean")[: name != "itl_ms"]
        yield from shared(f"{name}.p95", f"{name}.p99")[:1]


def _change(key: str, base: Point, new: Point, *, ranked: bool) -> Change:
    sides = runs(base, key), runs(new, key)
    if not all(side and min(side) > 0 for side in sides):
        before, after = (fmean(side) if side else None for side in sides)
        return Change(
            key=key, base=before, new=after, change=after / before - 1 if before and after is not None else None
        )
    middle, margin, _ = shift(*sides)
    verdict: Verdict = "unknown"
    if margin is not None and ranked:
        better = FIGURES[key.partition(".")[0]].better
        beyond: Verdict = "changed" if not better else "better" if (middle > 0) == (better == "higher") else "worse"
        verdict = beyond if abs(middle) > margin + 1e-12 else "within noise"
    return Change(
        key=key,
        base=geometric_mean(sides[0]),
        new=geometric_mean(sides[1]),
        change=as_change(middle),
        low=None if margin is None else as_change(middle - margin),
        high=None if margin is None else as_change(middle + margin),
        verdict=verdict,
    )


def _errors(base: Point, new: Point, *, ranked: bool) -> Change:
    before, after = failed_share(base), failed_share(new)
    if before is None or after is None:
        return Change(key=ERRORS, base=before, new=after)
    rose, fell = errors_rose(base.requests, new.requests), errors_rose(new.requests, base.requests)
    verdict: Verdict = "unknown" if not ranked else "worse" if rose else "better" if fell else "within noise"
    return Change(key=ERRORS, base=before, new=after, change=after - before, verdict=verdict)


def _gate(bound: Bound, base: Point, new: Point, blocked: str | None) -> Gate:
    def undecided(why: str) -> Gate:
        return Gate(rule=bound.text, passed=None, message=why)

    if bound.key == ERRORS and blocked != "kinds_differ":
        if (before := failed_share(base)) is None or (after := failed_share(new)) is None:
            return undecided("A side does not state its failures.")
        passed = not errors_rose(base.requests, new.requests, bound.change)
        return Gate(rule=bound.text, passed=passed, message=f"Failed requests went from {before:.2%} to {after:.2%}.")
    if blocked:
        return undecided(f"The two are not ranked (see the warning {blocked}).")
    sides = runs(base, bound.key), runs(new, bound.key)
    if not all(sides):
        return undecided(f"{bound.key} was not measured in the {'new' if sides[0] else 'base'} result.")
    if min(map(min, sides)) <= 0:
        if max(map(max, sides)) == 0:
            return Gate(rule=bound.text, passed=True, message=f"{bound.key} is 0 in every run.")
        return undecided(f"{bound.key} is 0 in some runs, so it has no change in percent. Bound it with --slo.")
    return judge_shift(bound, shift(*sides), min(map(len, sides)))


def _findings(points: list[PointComparison], unmatched: int) -> Iterator[Note]:
    gates = [(point, gate) for point in points for gate in point.gates]
    for passed, code, words in ((False, "gate_failed", "failed"), (None, "gate_undecided", "cannot be decided")):
        if found := [(point, gate) for point, gate in gates if gate.passed is passed]:
            point, gate = max(found, key=lambda pair: pair[1].repeats_needed or 0)
            others = f" The same goes for {len(found) - 1} more." * (len(found) > 1)
            yield Note(code, f"The gate {gate.rule} {words} at {point.name}: {gate.message}{others}")
            break
    changes = [(point, change) for point in points for change in point.changes]
    for verdict in ("worse", "better"):
        moved = sorted((pair for pair in changes if pair[1].verdict == verdict), key=lambda p: -abs(p[1].change or 0))
        if moved:
            named = "; ".join(
                f"{label(change.key)} {change.change:+.1%} at {point.name}" for point, change in moved[:_NAMED]
            )
            more = f"; and {len(moved) - _NAMED} more" * (len(moved) > _NAMED)
            yield Note(verdict, f"{verdict.capitalize()} in {len(moved)} of {len(changes)} figures: {named}{more}.")
    verdicts = {change.verdict for _, change in changes if change.key != ERRORS or change.verdict != "within noise"}
    if points and not verdicts & {"worse", "better", "changed"}:
        if "within noise" in verdicts:
            yield Note("within_noise", "Every change that can be judged is within noise.")
        else:
            yield Note("not_judged", "The changes are shown, but none can be judged; the warnings say why.")
    if unmatched or not points:
        message = (
            f"There is no match for {unmatched} of the points" if points else "No point of the one matches the other"
        )
        yield Note("unmatched", f"{message}. Measure both with the same load shape, levels and lengths.")


def _capacities(base: Result, new: Result) -> Iterator[Note]:
    if base.capacity and new.capacity:
        before, after = (
            "none" if found.level is None else f"{'at least ' * (found.limit != 'slo')}{found.shape} {found.level:,g}"
            for found in (base.capacity, new.capacity)
        )
        yield Note("capacity", f"The base found a capacity of {before}, the new result {after}. No gate judges this.")


def _without_echoes(warnings: list[Note]) -> list[Note]:
    """The first of each kind that points raise stands for the rest."""
    counts = Counter(note.code for note in warnings if note.message.startswith("At "))
    kept: dict[str, Note] = {}
    for note in warnings:
        more = f" The same goes for {counts[note.code] - 1} more." * (counts[note.code] > 1)
        kept.setdefault(note.code if counts[note.code] else note.message, Note(note.code, note.message + more))
    return list(kept.values())
