"""Whether one level passes: by the SLO's rules, and by whether its queue keeps growing."""

import math

import numpy as np

from infermeter._metrics.samples import Floats
from infermeter._metrics.slo import all_met, attains
from infermeter._metrics.values import FROM_THE_PLAN
from infermeter._model.capacity import QUEUE, Trial
from infermeter._model.figures import TOTALS
from infermeter._model.phrases import brief
from infermeter._model.result import Point, RuleVerdict
from infermeter._model.slo import ERRORS, Rule, parse_rule

_GROWTH = 0.01  # seconds of delay added per second; that is also the share by which the rate is too high
_FEWEST_REQUESTS = 12
_CLEAR_T = 4.0  # Student's t of the slope


def is_floor(rule: Rule) -> bool:
    """A demand for throughput gets easier as the load rises, so it cannot steer the search."""
    return rule.metric in TOTALS and not rule.is_upper


def judge(point: Point) -> Trial:
    """Rules that demand a throughput are left out."""
    level = point.load.level or 0
    rules = [rule for rule in (point.slo.rules if point.slo else ()) if not is_floor(parse_rule(rule.rule))]
    broken = _broken(point, rules)
    met = False if broken else all_met([rule.met for rule in rules])
    if point.valid is False and not _stands(met, point, rules):
        faults = ", ".join(sorted(_client_faults(point)))
        return Trial(level=level, met=None, reason=f"the client did not keep up ({faults})")
    if broken:
        reason = "; ".join(broken.values())
        if failed := point.requests.failed:
            ended = failed + (point.requests.ok or 0)
            reason += f"; {failed:,} of {ended:,} requests failed ({next(iter(point.errors))})"
        return Trial(level=level, met=False, broke=list(broken), reason=reason, abandoned=not point.complete)
    if met is None:
        missing = ", ".join(rule.key for rule in rules if rule.met is None)
        return Trial(level=level, met=None, reason=f"{missing} was not measured")
    return Trial(level=level, met=True) if point.complete else Trial(level=level, met=None, reason="it ended early")


def _broken(point: Point, rules: list[RuleVerdict]) -> dict[str, str]:
    """What broke, each with the evidence in words."""
    broken, slo = {rule.rule: describe(rule) for rule in rules if rule.met is False}, point.slo
    if slo and not broken and slo.attainment is not None and not attains(slo.attainment, slo.required or 0):
        together = " and ".join(rule.rule for rule in rules if rule.per_request)
        broken[together] = f"only {slo.attainment:.1%} of requests met {together} together"
    if point.complete and (growth := queue_growth(point)):
        broken[QUEUE] = growth
    return broken


def _client_faults(point: Point) -> set[str]:
    return {note.code for note in point.warnings if note.code.startswith("client_")} - {"client_overhead"}


def _stands(met: bool | None, point: Point, rules: list[RuleVerdict]) -> bool:
    """Whether the verdict on an invalid point holds all the same."""
    if _client_faults(point) != {"client_read_late"}:
        return False
    # A late read moves a time by at most the loop's longest lag, and only ever lengthens TTFT and E2E.
    lag_ms = point.client.get("loop_lag_max_ms") or math.inf
    sure = [_beyond_doubt(rule, point, lag_ms) for rule in rules if rule.met is met]
    if met:
        return all(sure)
    return any(sure) or (point.complete and queue_growth(point, lag_ms) is not None)


def _beyond_doubt(rule: RuleVerdict, point: Point, lag_ms: float) -> bool:
    if rule.key == ERRORS or rule.value is None or (rule.met and rule.key.partition(".")[0] in FROM_THE_PLAN):
        return True
    if rule.unit != "ms" or not rule.per_request:
        return rule.unit == "ms" and abs(rule.value - rule.bound) > lag_ms
    # A percentile within the required share that is far past the bound shows too many misses.
    required = 100 * ((point.slo and point.slo.required) or 0)
    values = (point.figure(f"{rule.key}.p{percent}") or 0 for percent in (50, 90, 95, 99) if percent <= required)
    return rule.met is False and max(values, default=0) > rule.bound + lag_ms


def describe(rule: RuleVerdict) -> str:
    if rule.value is None:
        return f"failed requests break {rule.rule}"
    if rule.per_request:
        return f"only {rule.value:.1%} of requests met {rule.rule}"
    value = f"{rule.value:.1%}" if rule.unit == "share" else f"{brief(rule.value)} {rule.unit}".strip()
    return f"{value} breaks {rule.rule}"


def queue_growth(point: Point, doubt_ms: float = 0.0) -> str | None:
    """In an open loop, the evidence that requests arrive faster than they are served. `doubt_ms` of delay is none."""
    if point.load.rate is None:
        return None
    wait_ms = point.figure("wait_ms.max") or 0  # late reads add up in it, so no doubt is small enough
    if wait_ms > 20 and not doubt_ms and any(note.code == "rate_not_held" for note in point.warnings):
        return f"requests fell behind their schedule, by up to {brief(wait_ms)} ms"
    sampled = [request for request in (point.charts.requests if point.charts else ()) if request[3]]
    sampled = sampled[len(sampled) // 10 :]  # an idle server serves the first ones sooner
    if len(sampled) < _FEWEST_REQUESTS:
        return None
    sent, first, end = np.array([(sent, first or end, end) for sent, first, end, _ in sampled]).T
    for name, delays in (("TTFT", first - sent), ("latency", end - sent)):
        if rise := _steady_rise(sent, delays, doubt_ms / 1e3):
            name = name if point.metrics.get("ttft_ms") else "latency"
            return f"the queue kept growing ({name} rose from {brief(1e3 * rise[0])} to {brief(1e3 * rise[1])} ms)"
    return None


def _steady_rise(sent_s: Floats, delays_s: Floats, doubt_s: float) -> tuple[float, float] | None:
    """The median delays of the first and the last third, if delay rose all the way and beyond its scatter."""
    if not np.ptp(sent_s) or not np.ptp(delays_s):
        return None
    times, delays = ([float(np.median(third)) for third in np.array_split(row, 3)] for row in (sent_s, delays_s))
    all_the_way = np.all(np.diff(delays) > _GROWTH / 2 * np.diff(times))
    far_enough = delays[2] - delays[0] > _GROWTH * (times[2] - times[0]) + doubt_s
    correlation = float(np.corrcoef(sent_s, delays_s)[0, 1])
    clear = correlation > 0 and correlation**2 * (len(sent_s) - 2) > _CLEAR_T**2 * (1 - correlation**2)
    return (delays[0], delays[2]) if all_the_way and far_enough and clear else None
