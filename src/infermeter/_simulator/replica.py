"""The scheduler on a virtual clock. It takes a run of equal steps at once, and cuts it short when a request comes."""

import math
from array import array
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from infermeter._model.profile import Profile
from infermeter._simulator.scheduler import Batch, Scheduler, Sequence

Floats = NDArray[np.float64]


class Log(NamedTuple):
    """What a replica did: one entry per run of steps."""

    start_s: Floats
    end_s: Floats
    first_step: Floats
    steps: Floats
    decoding: Floats
    context: Floats
    prefill: Floats
    attention: Floats
    running: Floats
    waiting: Floats
    kv_tokens: Floats

    @property
    def mean_running(self) -> float:
        """While any sequence ran."""
        return float(np.average(self.running, weights=self.end_s - self.start_s + 1e-12))

    def seconds(self, profile: Profile) -> Floats:
        """How long each run would take on another server."""
        seconds: Floats = run_s(profile, self.decoding, self.context, self.prefill, self.attention, self.steps)
        return seconds

    def step_ends_s(self, profile: Profile, first: int, stop: int) -> Floats:
        steps = np.arange(first, stop)
        run = np.searchsorted(self.first_step, steps, side="right") - 1
        batch = self.decoding[run], self.context[run], self.prefill[run], self.attention[run]
        ends: Floats = self.start_s[run] + run_s(profile, *batch, steps + 1 - self.first_step[run])
        return ends


def run_s(profile: Profile, decoding: Any, context: Any, prefill: Any, attention: Any, steps: Any) -> Any:
    """Step time is linear in the context, so the middle step is the mean."""
    return steps * profile.step_s(decoding, context + decoding * (steps - 1) / 2, prefill, attention)


class Replica:
    """`begin` a run, and `end` it when it is `due`."""

    def __init__(self, profile: Profile) -> None:
        self.scheduler = Scheduler(profile)
        self.due = math.inf  # infinite while it is idle
        self.in_flight = 0
        self.arrived: deque[Sequence] = deque()
        self.withdrawn: list[Sequence] = []
        self._profile = profile
        self._rows = array("d")
        self._batch = Batch(0, 0, 0, 0, 0)
        self._start = 0.0
        self._steps = 0

    def begin(self, now: float) -> None:
        scheduler = self.scheduler
        while self.arrived:
            scheduler.add(self.arrived.popleft())
        while self.withdrawn:
            if (sequence := self.withdrawn.pop()).generated < sequence.output_tokens:
                scheduler.abort(sequence)
        if scheduler.busy:
            self._batch = batch = scheduler.plan()
            self._start, self._steps = now, batch.steps
            self.due = now + run_s(self._profile, *batch)

    def interrupt(self, now: float) -> None:
        """Let the run end with the step that is under way."""
        if self._steps > 1 and now < self.due:
            batch, elapsed = self._batch, now - self._start
            first, both = (run_s(self._profile, *batch[:4], steps) for steps in (1, 2))
            growth = max(0.0, both - 2 * first)
            base = first - growth / 2
            steps = math.ceil(2 * elapsed / (base + math.sqrt(base**2 + 2 * growth * elapsed)))
            self._steps = min(self._steps, max(1, steps))
            self.due = max(now, self._start + run_s(self._profile, *batch[:4], self._steps))

    def end(self) -> list[Sequence]:
        scheduler, batch, steps = self.scheduler, self._batch, self._steps
        state = *scheduler.occupancy(), scheduler.used_tokens + steps * batch.decoding
        self._rows.extend((self._start, self.due, scheduler.step, steps, *batch[:4], *state))
        self.due, self._steps = math.inf, 0
        return scheduler.advance(steps)

    def log(self) -> Log:
        return Log(*np.frombuffer(self._rows).reshape(-1, len(Log._fields)).T.copy())
