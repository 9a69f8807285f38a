"""Whether one level passes: by the SLO's rules, and by whether its queue keeps growing."""

import math
from collections import Counter

import numpy as np
from msgspec import structs

from infermeter._metrics.diagnosis_words import brief
from infermeter._metrics.slo import all_met, judged_value
from infermeter._metrics.values import FROM_THE_PLAN, request_values
from infermeter._model.capacity import QUEUE, Trial
from infermeter._model.figures import DISTRIBUTIONS, FIGURES, TOTALS
from infermeter._model.record import Record
from infermeter._model.result import Point, RuleVerdict
from infermeter._model.slo import ERRORS, Rule, parse_rule
from infermeter._model.spec import Ending, Spec

_GROWTH = 0.01  # seconds of delay added per second; that is also the share by which the rate is too high
_FEWEST_REQUESTS = 12
_CLEAR_T = 4.0
_FEWEST_MISSES = 5


def is_floor(rule: Rule) -> bool:
    """A demand for throughput gets easier as the load rises, so it cannot steer the search."""
    return rule.metric in TOTALS and rule.operator.startswith(">")


def judge(point: Point) -> Trial:
    """Rules that demand a throughput are left out."""
    level, slo = point.load.level or 0, point.slo
    rules = [rule for rule in (slo.rules if slo else ()) if not is_floor(parse_rule(rule.rule))]
    broken = {rule.rule: describe(rule) for rule in rules if rule.met is False}
    if slo and not broken and slo.attainment is not None and slo.attainment < (slo.required or 0) - 1e-12:
        together = " and ".join(rule.rule for rule in rules if rule.per_request)
        broken[together] = f"only {slo.attainment:.1%} of requests met {together} together"
    if point.complete and (growth := queue_growth(point)):
        broken[QUEUE] = growth
    met = False if broken else all_met([rule.met for rule in rules])
    reason = "; ".join(broken.values())
    if point.valid is False:
        faults = {note.code for note in point.warnings if note.code.startswith("client_")} - {"client_overhead"}
        # A late read moves a time by at most the loop's longest lag, and only ever lengthens TTFT and E2E.
        lag_ms = point.client.get("loop_lag_max_ms") or math.inf
        sure = [_beyond_doubt(rule, point, lag_ms) for rule in rules if rule.met is met]
        stands = all(sure) if met else any(sure) or bool(QUEUE in broken and queue_growth(point, lag_ms))
        if not stands or faults != {"client_read_late"}:
            return Trial(level=level, met=None, reason=f"the client did not keep up ({', '.join(sorted(faults))})")
    if met is None:
        reason = f"{', '.join(rule.key for rule in rules if rule.met is None)} was not measured"
    elif not point.complete and not broken:
        met, reason = None, "it ended early"
    if broken and (failed := point.requests.failed):
        reason += f"; {failed:,} of {failed + (point.requests.ok or 0):,} requests failed ({next(iter(point.errors))})"
    return Trial(level=level, met=met, broke=list(broken), reason=reason, abandoned=bool(broken) and not point.complete)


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
        if not np.ptp(sent) or not np.ptp(delays):
            continue
        times, levels = ([float(np.median(part)) for part in np.array_split(row, 3)] for row in (sent, delays))
        rising = all(later > _GROWTH / 2 * took for later, took in zip(np.diff(levels), np.diff(times), strict=True))
        fit = float(np.corrcoef(sent, delays)[0, 1])
        clear = fit > 0 and fit**2 * (len(sent) - 2) > _CLEAR_T**2 * (1 - fit**2)
        if rising and clear and levels[2] - levels[0] > _GROWTH * (times[2] - times[0]) + doubt_ms / 1e3:
            name = name if point.metrics.get("ttft_ms") else "latency"
            return f"the queue kept growing ({name} rose from {brief(1e3 * levels[0])} to {brief(1e3 * levels[2])} ms)"
    return None


class Hopeless:
    """A watch that abandons a measurement once the requests still to come could not save it."""

    def __init__(self, spec: Spec, planned: int | None) -> None:
        self._extent, self._planned = spec.extent.settled(spec.load), planned
        self._allowed = {rule: share for rule in spec.slo.rules if (share := _allowed(rule, spec)) is not None}
        self._means = [
            r for r in spec.slo.rules if r.statistic == "mean" and "<" in r.operator and r.metric != "itl_ms"
        ]
        self._misses: Counter[Rule] = Counter()
        self._sums = dict.fromkeys(self._means, 0.0)
        self._seen, self._start_us = 0, 0

    def __call__(self, record: Record) -> Ending | None:
        if record.warmup or (record.status == "cancelled" and not record.error):
            return None
        self._start_us = min(self._start_us, record.sent_us) if self._seen else record.sent_us
        self._seen += 1
        values = request_values(record) if record.status == "ok" else {}
        for rule in self._allowed:
            if record.status != "ok" or rule.metric == ERRORS:
                self._misses[rule] += record.status == "failed"
            elif (value := judged_value(rule.metric, record, values)) is not None:
                self._misses[rule] += not rule.holds(value)
        for rule in self._means:
            self._sums[rule] += judged_value(rule.metric, record, values) or 0.0 if values else 0.0
        total = self._most_requests(record)
        lost = any(
            self._misses[rule] >= max(_FEWEST_MISSES, round(share * total) + 2) for rule, share in self._allowed.items()
        )
        lost |= any(self._sums[rule] > rule.bound * total for rule in self._means)
        return "abandoned" if lost and self._seen < 0.8 * total else None

    def _most_requests(self, latest: Record) -> float:
        """Where only the clock ends the load, twice what the pace so far would give."""
        seconds = max(1, latest.sent_us + latest.end_us - self._start_us) / 1e6
        by_pace = 2 * self._seen * max(1, (self._extent.duration_s or math.inf) / seconds)
        return self._planned or min(self._extent.requests or math.inf, by_pace)


def opposite(rule: Rule) -> Rule:
    return structs.replace(rule, operator={"<": ">=", "<=": ">", ">": "<=", ">=": "<"}[rule.operator])


def _allowed(rule: Rule, spec: Spec) -> float | None:
    """The share of requests that may miss the rule's bound; None if single requests do not tell."""
    upper = "<" in rule.operator
    if rule.metric == ERRORS:
        return rule.bound if upper else None
    if rule.per_request:
        return 1 - spec.slo.attainment
    if rule.metric not in DISTRIBUTIONS or rule.metric == "itl_ms" or rule.statistic == "mean":
        return None
    if FIGURES[rule.metric].better != ("lower" if upper else "higher"):
        return None
    share = float({"min": "p0", "max": "p100"}.get(str(rule.statistic), str(rule.statistic))[1:]) / 100
    return 1 - share if upper else share
