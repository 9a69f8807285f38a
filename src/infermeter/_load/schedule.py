"""Load shapes as pure functions from a request's number to its offset in seconds, so that nothing drifts."""

import bisect
import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from infermeter._model.load import Extent, Load, Stage
from infermeter._model.request import Workload

# Random gaps are scaled so that each block of this many arrivals has exactly the rate asked for.
_BLOCK = 8192


def planned_requests(load: Load, extent: Extent, workload: Workload) -> int | None:
    """How many measured requests there are to send; None where that depends on the server's speed."""
    extent = extent.settled(load)
    duration = extent.duration_s
    if load.shape == "trace":
        offsets = () if workload.offsets_s is None else workload.offsets_s
        rows = len(offsets) if duration is None else bisect.bisect_left(offsets, duration * (load.level or 1))
        return min(workload.requests_before(rows), extent.requests or 2**63)
    if duration is None:
        return extent.requests
    if load.rate is None:
        return None
    full_load_s = sum(_area(stage) for stage in load.stages) if load.stages else duration
    return min(max(1, round(load.rate * full_load_s)), extent.requests or 2**63)


def mean_rate(load: Load, workload: Workload) -> float:
    """Arrivals per second in an open loop."""
    if load.shape == "trace" and (offsets := workload.offsets_s) is not None:
        return (load.level or 1) * len(offsets) / (float(offsets[-1]) or 1)
    return load.rate or 1


def arrival_offsets(load: Load, count: int, seed: int) -> Callable[[int], float]:
    """When each of `count` requests of an open loop is due."""
    rate, arrival = load.rate or 1, load.arrival or "poisson"
    shape = float(arrival.partition(":")[2] or 1)

    @lru_cache(maxsize=1)
    def block(number: int) -> Sequence[float]:
        size = min(_BLOCK, count - number * _BLOCK)
        gaps = np.random.default_rng([seed, number]).gamma(shape, size=size) + 1e-300
        return list(map(float, (np.cumsum(gaps) - gaps) * size / gaps.sum() + number * _BLOCK))

    def offset(index: int) -> float:
        position = index if arrival == "constant" else block(index // _BLOCK)[index % _BLOCK]
        return _staged_time(load.stages, position / rate) if load.stages else position / rate

    return offset


def client_phases(load: Load, seed: int) -> list[float]:
    """Each client's offset within the period: its own slice of it, at a random place."""
    clients = int(load.level or 1)
    places = np.arange(clients) + np.random.default_rng(seed).random(clients)
    return list(map(float, (places - places[0]) / (load.rate or 1)))


def first_time_at(stages: Sequence[Stage], multiple: float, earliest: float) -> float:
    """The first moment from `earliest` on at which the stages reach `multiple`; infinite if they never do."""
    begin = 0.0
    for stage in stages:
        slope = (stage.end - stage.start) / stage.seconds
        moment = max(earliest, begin)
        if moment < begin + stage.seconds:
            if stage.start + slope * (moment - begin) >= multiple:
                return moment
            if slope > 0 and stage.end > multiple:
                return begin + (multiple - stage.start) / slope
        begin += stage.seconds
    return math.inf


def _area(stage: Stage) -> float:
    return (stage.start + stage.end) / 2 * stage.seconds


def _staged_time(stages: Sequence[Stage], full_load_s: float) -> float:
    """The moment by which the stages have offered as much as `full_load_s` at the plain level would."""
    begin = 0.0
    for stage in stages:
        if full_load_s < _area(stage):
            slope = (stage.end - stage.start) / stage.seconds
            reached = math.sqrt(max(0.0, stage.start**2 + 2 * slope * full_load_s))
            return begin + (2 * full_load_s / (stage.start + reached) if full_load_s > 0 else 0.0)
        full_load_s -= _area(stage)
        begin += stage.seconds
    return begin
