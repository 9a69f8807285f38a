"""Says in words where throughput stops growing and why, as far as the points give evidence."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import structs

from infermeter._metrics.diagnosis_causes import from_latencies, from_telemetry
from infermeter._metrics.diagnosis_words import brief, label, rate_key, throughput
from infermeter._metrics.repeats import failed_share
from infermeter._model.note import Note
from infermeter._model.result import Point

_FLAT = 0.15  # throughput that grows slower than load^0.15 (11% per doubling) has stopped growing
_NEAR_PEAK = 0.85
_WALL = 0.05  # of requests
_MOST_CURVES = 12


class _Curve(NamedTuple):
    """Points that differ only in their level, in rising order."""

    name: str
    points: list[Point]

    @property
    def served(self) -> list[Point]:
        """Those that show the server. If the client fell short everywhere, the warnings say so."""
        rate = rate_key(self.points)
        measured = [point for point in self.points if point.figure(rate) and not quota_share(point)]
        return [point for point in measured if not _client_bound(point)] or measured

    @property
    def sound(self) -> list[Point]:
        return [point for point in self.served if point.complete]


def diagnose(points: list[Point]) -> list[Note]:
    """The findings of each curve, its answer first. A single point has some only if something held it back."""
    curves = _curves(points)
    named: dict[Note, list[str]] = defaultdict(list)  # curves that have the same finding share it
    for curve in curves if len(curves) <= _MOST_CURVES else ():
        for note in _findings(curve):
            named[note].append(curve.name)
    return [
        Note(note.code, f"{'; '.join(names)}: {note.message}" if any(names) else note.message)
        for note, names in named.items()
    ]


def causes(points: list[Point]) -> list[Note]:
    """Only what limits the first curve."""
    return [note for curve in _curves(points)[:1] for note in _causes(curve)]


def mark_knees(points: list[Point]) -> list[Point]:
    knees = {id(_knee(curve.sound)) for curve in _curves(points)}
    return [structs.replace(point, knee=True) if id(point) in knees else point for point in points]


def quota_share(point: Point) -> float:
    """The share of requests refused with 429, if that makes a wall; else 0."""
    share = point.errors.get("http_429", 0) / max(1, (point.requests.ok or 0) + (point.requests.failed or 0))
    return share if share >= _WALL else 0.0


def _curves(points: list[Point]) -> list[_Curve]:
    """Of a mix, only its total."""
    mixed = any(point.cohort == "all" for point in points)
    groups: dict[bytes, list[Point]] = defaultdict(list)
    labels: dict[bytes, dict[str, Any]] = {}
    for point in points:
        if point.load.level and (point.cohort == "all" or not mixed):
            traits = {"cohort": point.cohort, "load": point.load.shape, **point.config, **point.workload}
            labels[key := msgspec.json.encode(traits, order="sorted")] = traits
            groups[key].append(point)
    names = dict.fromkeys(name for traits in labels.values() for name in traits)
    varying = [name for name in names if len({str(traits.get(name)) for traits in labels.values()}) > 1]
    return [
        _Curve(
            ", ".join(f"{name}={labels[key][name]}" for name in varying if name in labels[key]),
            sorted(found, key=lambda point: point.load.level or 0),
        )
        for key, found in groups.items()
    ]


def _knee(points: list[Point]) -> Point | None:
    """The level beyond which more load no longer pays; None if the highest still does."""
    rate = rate_key(points)
    peak = max((point.figure(rate) or 0 for point in points), default=0)
    high = [point for point in points if (point.figure(rate) or 0) >= _NEAR_PEAK * peak]
    best = max(high, key=lambda point: (point.figure(rate) or 0) / (point.load.level or 1) ** _FLAT, default=None)
    if not points or best is not points[-1]:
        return best
    return points[-2] if len(points) > 1 and _only_queues(points[-2], points[-1], rate) else None


def _only_queues(before: Point, after: Point, rate: str) -> bool:
    """Whether a step in an offered rate was mostly not served, and showed as latency instead."""
    key = _latency_key(before)
    offered = (after.load.level or 1) / (before.load.level or 1) - 1
    served = (after.figure(rate) or 0) / (before.figure(rate) or 1) - 1
    slower = bool(key and (after.figure(key) or 0) > 3 * (before.figure(key) or 0))
    return after.load.shape == "rate" and served < offered / 4 and slower


def _findings(curve: _Curve) -> Iterator[Note]:
    points, found = curve.sound, list(_causes(curve))
    rate = rate_key(curve.points)
    yield from (note for note in found if note.code == "quota")
    if len(points) > 1:
        knee, top = _knee(points), points[-1]
        before = knee or points[-2]
        gain = (top.figure(rate) or 0) / (before.figure(rate) or 1) - 1
        if knee:
            message = f"Throughput stops growing at {knee.load}, with {throughput(knee, rate)}. "
            added = f"only {gain:.0%}" if gain >= 0.005 else "nothing"
            yield Note("saturated", f"{message}Going on to {top.load} adds {added}{_slowing(knee, top)}.")
        else:
            message = f"Throughput is still growing at {top.load}, with {throughput(top, rate)}: {gain:+.0%} from "
            advice = "" if found or top is not curve.points[-1] else " Try higher levels."
            yield Note("growing", f"{message}{before.load}{_slowing(before, top)}.{advice}")
    elif points and found:
        key = _latency_key(points[0])
        latency = f", {label(key)} {brief(points[0].figure(key) or 0)} ms" if key else ""
        yield Note("throughput", f"At {points[0].load}: {throughput(points[0], rate)}{latency}.")
    yield from (note for note in found if note.code != "quota")


def _latency_key(point: Point) -> str | None:
    keys = (f"{name}.{statistic}" for name in ("ttft_ms", "e2e_ms") for statistic in ("p95", "mean", "p50"))
    return next((key for key in keys if point.figure(key)), None)


def _slowing(before: Point, after: Point) -> str:
    if not (key := _latency_key(before)) or not (value := after.figure(key)):
        return ""
    doubt = " (uncertain: the client did not keep up)" if False in (before.valid, after.valid) else ""
    return f", while {label(key)} goes from {brief(before.figure(key) or 0)} to {brief(value)} ms{doubt}"


def _client_bound(point: Point) -> bool:
    """Late reads blur latencies, but do not hold throughput back."""
    codes = {note.code for note in point.warnings}
    return (point.valid is False and "client_read_late" not in codes) or bool(
        codes & {"client_sent_late", "client_cpu", "client_sockets"}
    )


def _causes(curve: _Curve) -> Iterator[Note]:
    if walled := [point for point in curve.points if quota_share(point)]:
        most = max(curve.points, key=lambda point: point.figure("request_rps") or 0)
        through = f"at most {throughput(most, 'request_rps')}" if most.figure("request_rps") else "none"
        yield Note(
            "quota",
            f"A quota, not the server's capacity, limits this result: at {walled[0].load}, "
            f"{quota_share(walled[0]):.0%} of requests were refused with HTTP 429, and {through} got through. "
            "Raise the rate limit, or stay below it.",
        )
    points, top = curve.sound, curve.points[-1]
    overhead = any(note.code == "client_overhead" for note in top.warnings)
    if len(curve.points) > 1 and (overhead or (_client_bound(top) and top not in curve.served)):
        yield Note(
            "client_limit",
            f"At {top.load} the limit is the client: infermeter could not keep up, so the server may do more. "
            "Add --workers, or use a larger client machine.",
        )
    capped = top.load.max_in_flight and (top.figure("peak_concurrency") or 0) >= top.load.max_in_flight
    if capped and any(note.code == "rate_not_held" for note in top.warnings):
        yield Note("client_limit", f"At {top.load}, --max-in-flight {top.load.max_in_flight} held requests back.")
    cause = from_telemetry(points) or from_telemetry(curve.served)
    if cause := cause or (from_latencies(points, knee) if (knee := _knee(points)) else None):
        yield cause
    failing = [point for point in curve.points if (failed_share(point) or 0) >= _WALL and not quota_share(point)]
    if failing and len(curve.points) > 1:
        kind = f", most with {next(iter(failing[0].errors))}" if failing[0].errors else ""
        yield Note("errors", f"At {failing[0].load}, {failed_share(failing[0]):.0%} of requests failed{kind}.")
