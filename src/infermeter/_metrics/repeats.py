"""From the points of single measurements to those of a result: the repeats of one point become one."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

import msgspec
from msgspec import structs

from infermeter._metrics.slo import all_met, attains
from infermeter._metrics.statistics import interval
from infermeter._model.figures import FIGURES
from infermeter._model.note import Note
from infermeter._model.result import Counts, Point, RuleVerdict, SloVerdict, Spread
from infermeter._model.slo import ERRORS, parse_rule
from infermeter._model.telemetry import combine_server

_WITH_SPREAD = ("mean", "p50", "p90", "p95", "p99")
_STEADY_KEYS = ("output_tps", "request_rps", "e2e_ms.p50")
_UNSTABLE_RATIO = 1.25


def gather(measured: list[Point]) -> list[Point]:
    """In the order of their first measurement. The parts of a mix follow their total."""
    groups: dict[bytes, dict[str, list[Point]]] = defaultdict(lambda: defaultdict(list))
    for point in measured:
        identity = msgspec.json.encode([point.load, point.cohort, point.config, point.workload], order="sorted")
        for part in (structs.replace(point, cohorts=[]), *point.cohorts):
            groups[identity][part.cohort].append(part)
    return [combine(repeats) for parts in groups.values() for repeats in parts.values()]


def combine(repeats: list[Point]) -> Point:
    """Every repeat is counted, but one that was cut short shapes the figures only if none ran to its end."""
    if len(repeats) == 1:
        return repeats[0]
    used = [point for point in repeats if point.complete] or repeats
    valid = all_met([point.valid for point in used])
    spread = {key: _spread(values) for key, values in _repeated_figures(used)}
    slo = _verdict(used, valid)
    notes = {note.code: note for point in reversed(used) for note in point.warnings}
    notes |= {note.code: note for note in _disagreements(used, spread)}
    return structs.replace(
        used[0],
        requests=_summed([point.requests for point in repeats]),
        errors=dict(sum((Counter(point.errors) for point in repeats), Counter()).most_common()),
        error_messages={kind: text for point in repeats for kind, text in point.error_messages.items()},
        metrics=_medians([point.metrics for point in used]),
        spread=spread,
        server=combine_server([point.server for point in repeats]),
        client=max((point.client for point in used), key=lambda client: client.get("cpu_share") or 0),
        slo=slo,
        valid=valid,
        warnings=list(notes.values()),
        worst_client=max((point.worst_client for point in used if point.worst_client), key=_badness, default=None),
        turns=_turns(used),
        charts=None,
        repeats=repeats,
    )


def failed_share(point: Point) -> float | None:
    ok, failed = point.requests.ok, point.requests.failed
    return failed / (ok + failed) if ok is not None and failed is not None and ok + failed else None


def _medians(figures: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Of each key, over the repeats that have it. A distribution's `n` is a count, so it is summed."""
    combined: dict[str, Any] = {}
    for key in dict.fromkeys(key for repeat in figures for key in repeat):
        if not (values := [repeat[key] for repeat in figures if repeat.get(key) is not None]):
            combined[key] = None
        elif isinstance(values[0], dict):
            combined[key] = _medians(values)
        else:
            combined[key] = sum(values) if key == "n" else values[0] if len(set(values)) == 1 else median(values)
    return combined


def _repeated_figures(points: list[Point]) -> Iterator[tuple[str, list[float]]]:
    for name in FIGURES:
        for key in (name, *(f"{name}.{statistic}" for statistic in _WITH_SPREAD)):
            if len(values := [value for point in points if (value := point.figure(key)) is not None]) > 1:
                yield key, values


def _spread(values: list[float]) -> Spread:
    (low, high), middle = interval(values), median(values)
    return Spread(min=min(values), max=max(values), low=min(low, middle), high=max(high, middle))


def _summed(counts: list[Counts]) -> Counts:
    columns = {name: [getattr(count, name) for count in counts] for name in Counts.__struct_fields__}
    return Counts(**{name: None if None in values else sum(values) for name, values in columns.items()})


def _badness(client: dict[str, Any]) -> tuple[int, float]:
    return client["failed"], (client["e2e_ms"] or {}).get("p95", 0.0)


def _turns(points: list[Point]) -> list[dict[str, Any]]:
    by_turn = defaultdict(list)
    for point in points:
        for turn in point.turns:
            by_turn[turn["turn"]].append(turn)
    return [_medians(turns) for _, turns in sorted(by_turn.items())]


def _verdict(points: list[Point], valid: bool | None) -> SloVerdict | None:
    """A rule on a figure is judged on the median of the repeats; a share of requests on all requests together."""
    if not (verdicts := [point.slo for point in points if point.slo]):
        return None
    weights = [(point.requests.ok or 0) + (point.requests.failed or 0) for point in points if point.slo]
    required = verdicts[0].required or 1.0
    by_rule = zip(*(verdict.rules for verdict in verdicts), strict=True)
    rules = [_rule_verdict(repeats, weights, required) for repeats in by_rule]
    met = [rule.met for rule in rules]
    if (attainment := _pooled([verdict.attainment for verdict in verdicts], weights)) is not None:
        met.append(attains(attainment, required))
    goodputs = [verdict.goodput_rps for verdict in verdicts if verdict.goodput_rps is not None]
    return structs.replace(
        verdicts[0],
        met=None if valid is False else all_met(met),
        attainment=attainment,
        goodput_rps=median(goodputs) if goodputs else None,
        rules=rules,
    )


def _rule_verdict(repeats: Sequence[RuleVerdict], weights: list[int], required: float) -> RuleVerdict:
    first = repeats[0]
    if first.per_request or first.key == ERRORS:
        value = _pooled([repeat.value for repeat in repeats], weights)
    else:
        values = [math.inf if repeat.value is None else repeat.value for repeat in repeats if repeat.met is not None]
        value = median(values) if values else None
    if value is None:
        return first
    met = attains(value, required) if first.per_request else parse_rule(first.rule).holds(value)
    return structs.replace(first, met=met, value=None if value == math.inf else value)


def _pooled(shares: list[float | None], weights: list[int]) -> float | None:
    known = [(share, max(1, weight)) for share, weight in zip(shares, weights, strict=True) if share is not None]
    return sum(share * weight for share, weight in known) / sum(weight for _, weight in known) if known else None


def _disagreements(points: list[Point], spread: dict[str, Spread]) -> Iterator[Note]:
    for key in _STEADY_KEYS:
        ends = spread.get(key, Spread())
        if ends.min and ends.max and ends.max > _UNSTABLE_RATIO * ends.min:
            yield Note(
                "unstable",
                f"The repeats disagree: {key} ran from {ends.min:,.5g} to {ends.max:,.5g}. Short runs, a cold server "
                "or other traffic can cause that. Go by the interval; run longer, or raise --repeats.",
            )
            break
    verdicts = [point.slo.met for point in points if point.slo]
    if True in verdicts and False in verdicts:
        yield Note(
            "slo_marginal",
            f"The SLO was met in {verdicts.count(True)} of {len(verdicts)} repeats, so this load is at its edge. "
            "Plan with a lower one.",
        )
