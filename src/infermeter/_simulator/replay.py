"""One simulated run, timed again for other step costs.

In a closed loop or a burst, who shares which step hardly depends on how long the steps take. So the fit simulates once
and then tries its coefficients on arrays, hundreds of times faster. An open loop needs a few rounds of that.
"""

import math

import numpy as np

from infermeter._model.profile import Profile
from infermeter._simulator.play import Played
from infermeter._simulator.replica import Floats


class Replay:
    def __init__(self, played: Played, profile: Profile, *, closed: bool, unmeasured: int = 0) -> None:
        """The first `unmeasured` requests count as warm-up."""
        self.log = log = played.logs[0]
        jobs = [job for job in played.jobs if job.ticket.index >= unmeasured and not job.error]
        self.complete = bool(jobs) and not any(job.error for job in played.jobs)
        self._overhead_ms, self._closed = profile.overhead_ms, closed and profile.overhead_ms > 0
        self._idle_s = log.start_s - np.concatenate([[0], log.end_s[:-1]])
        self._tokens = np.array([job.sequence.output_tokens for job in jobs], dtype=float)
        self._first = np.searchsorted(log.first_step, [job.sequence.runs[0].start for job in jobs], side="right") - 1
        self._last = np.searchsorted(log.first_step, [job.sequence.runs[-1].stop for job in jobs]) - 1
        queued_s = np.array([job.sent_s for job in jobs]) + profile.overhead_ms / 1000
        self._joined = np.minimum(np.searchsorted(log.end_s, queued_s), len(log.end_s) - 1)
        end_s, start_s = log.end_s[self._joined], log.start_s[self._joined]
        self._left = (end_s - queued_s) / np.maximum(end_s - start_s, 1e-12)  # of the run in which it was queued

    def figures(self, profile: Profile, keys: list[str]) -> list[float]:
        seconds = self.log.seconds(profile)
        # In a closed loop the server is idle only while a request is on its way.
        ends = np.cumsum(seconds + self._idle_s * (profile.overhead_ms / self._overhead_ms if self._closed else 1))
        sent = ends[self._joined] - self._left * seconds[self._joined] - profile.overhead_ms / 1000
        first, last = ends[self._first], ends[self._last]
        tpot = np.maximum(last - first, 1e-9) / np.maximum(self._tokens - 1, 1)
        values = {"ttft_ms": (first - sent) * 1e3, "e2e_ms": (last - sent) * 1e3, "tpot_ms": tpot * 1e3}
        values["decode_tps"] = 1 / tpot
        duration = last.max() - sent.min()
        rates = {"output_tps": self._tokens.sum() / duration, "request_rps": len(sent) / duration}
        return [float(rates[key]) if key in rates else _statistic(values, key) for key in keys]


def runs_needed(requests: int, total: int) -> int:
    """How many runs of this size make up `total` requests; tiny runs stop short of it."""
    return min(total // 75, math.ceil(total / requests))


def _statistic(values: dict[str, Floats], key: str) -> float:
    metric, _, statistic = key.partition(".")
    found = values[metric]
    if statistic == "mean":
        return float(found.sum() / len(found))
    rank, part = divmod(float(statistic[1:]) / 100 * (len(found) - 1), 1)  # np.percentile takes ten times as long
    pair = np.sort(found)[int(rank) : int(rank) + 2]
    return float(pair[0] + part * (pair[-1] - pair[0]))
