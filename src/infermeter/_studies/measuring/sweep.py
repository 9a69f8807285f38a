"""One measurement after another: in which order, on an idle server, and within the budget."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from msgspec import structs

from infermeter._load.schedule import planned_requests
from infermeter._metrics.repeats import failed_share, gather
from infermeter._model.errors import MeasurementError
from infermeter._model.note import Note
from infermeter._model.record import Record
from infermeter._model.result import Point
from infermeter._model.slo import ERRORS, Rule, Slo
from infermeter._model.spec import Ending, Spec
from infermeter._model.sweep import Budget
from infermeter._studies.measuring.bench import Bench
from infermeter._studies.measuring.budget import BudgetError, Wallet, hung_up
from infermeter._studies.measuring.hopeless import Hopeless
from infermeter._studies.measuring.session import Saved

T = TypeVar("T")
_IDLE_LIMIT_S = 30.0
_GONE = {"connect", "disconnected", "closed_on_reuse", "truncated"}


def rounds(items: Sequence[T], repeats: int) -> Iterator[tuple[T, int]]:
    """Each item with its repeat's number, up and down in turn, so that a steady drift weighs on all alike.

    With an odd number the middle round decides the median, so it takes the items in an order that has no slope.
    """
    rising = True
    for repeat in range(repeats):
        if repeat and 2 * repeat + 1 == repeats:
            order = [*items[::2], *reversed(items[1::2])]
        else:
            order, rising = list(items if rising else reversed(items)), not rising
        yield from ((item, repeat) for item in order)


class Course:
    """The measurements of one job. Use them inside `running`."""

    def __init__(self, bench: Bench, budget: Budget) -> None:
        self.bench, self.session, self._wallet = bench, bench.session, Wallet(budget, bench)
        self._last: Point | None = None
        self._waits = True

    def measure(self, spec: Spec, abandon_on: Slo | None = None, *, shorten: bool = True) -> Point:
        """Raises BudgetError if the budget does not cover it; with `shorten`, after measuring what it does cover."""
        if earlier := self._recall(spec):
            return earlier
        fitted = self._wallet.fit(spec, shorten=shorten)
        meter = self._wallet.meter(fitted, capped=fitted != spec)
        hopeless = None
        if abandon_on:
            planned = planned_requests(spec.load, spec.extent, self.bench.workload(spec))
            hopeless = Hopeless(structs.replace(spec, slo=abandon_on), planned)

        def watch(record: Record) -> Ending | None:
            return meter(record) or (hopeless(record) if hopeless else None)

        self._wait_idle()
        self._last = point = self.bench.measure(fitted, watch)
        self._wallet.settle(point, meter)
        cut = fitted != spec and (point.requests.planned or 0) >= (fitted.extent.requests or 0)
        if meter.stopped or cut:
            raise BudgetError(f"The budget ran out during {spec.load}, after {point.requests.sent:,} requests.")
        return point

    def sweep(self, specs: list[Spec], repeats: int = 1, stop_rules: Sequence[Rule] = ()) -> None:
        ceilings: dict[str, float] = {}
        guard = Slo(tuple(rule.opposite() for rule in stop_rules)) if stop_rules else None
        total = len(specs) * repeats
        for place, (spec, repeat) in enumerate(rounds(specs, repeats), 1):
            curve, level = repr(spec.workload), spec.load.level or 0
            if level >= ceilings.get(curve, math.inf):
                continue
            point = self.measure(structs.replace(spec, repeat=repeat), guard)
            if total > 1:
                require_alive(point, last=place == total)
            if (tripped := [rule for rule in stop_rules if _tripped(rule, point)]) or not point.complete:
                ceilings[curve] = level
                rules = " or ".join(rule.text for rule in tripped or stop_rules)
                message = f"--stop-if {rules} came true at {spec.load}, so the sweep went no higher."
                self.session.warn(Note("stopped_early", message))

    @contextmanager
    def running(self) -> Iterator[None]:
        """Probes the server. Once anything has been measured, the end of the budget ends only the block."""
        with self.session.salvaging(), self.bench:
            try:
                yield
            except BudgetError as error:
                if not self.session.measured:
                    raise
                self.session.complete = False
                self.session.warn(Note("budget", f"{error} With a larger budget, --resume and --out go on from here."))

    def points(self) -> list[Point]:
        return gather([point for _, point in self.session.measured])

    def finish(self, **sections: Any) -> Saved:
        return self.session.finish(cost=self._wallet.cost(), **sections)

    def _recall(self, spec: Spec) -> Point | None:
        """What was finished before --resume, even under a budget's cap on its requests that it never reached."""
        for measurement, point in self.session.earlier:
            if (earlier := measurement.spec).load == spec.load and earlier.repeat == spec.repeat:
                unreached = (point.requests.planned or 0) < (earlier.extent.requests or 0)
                same = structs.replace(spec, extent=earlier.extent) if unreached else spec
                if same == earlier and (found := self.session.recall(same)):
                    return found
        return None

    def _wait_idle(self) -> None:
        if not (last := self._last):
            return
        idle = self.bench.monitor.wait_idle(_IDLE_LIMIT_S) if self._waits else None
        if idle is False:
            self._waits = False
            message = (
                f"The server was still busy {_IDLE_LIMIT_S:g} s after {last.load}, so later points did not start on "
                "an idle server. It has other traffic, or goes on with requests that were given up."
            )
            self.session.warn(Note("not_idle", message))
        if idle is None and hung_up(last):
            time.sleep(min(_IDLE_LIMIT_S, backlog_s(last, [point for _, point in self.session.measured])))


def backlog_s(last: Point, measured: list[Point]) -> float:
    """How long a server that misses hang-ups needs for those of the last point, at the pace that it last showed."""
    for point in reversed(measured):
        if rate := point.figure("request_rps"):
            return 1.2 * hung_up(last) / rate + (point.figure("e2e_ms.min") or 0) / 1e3
    return 0.0


def require_alive(point: Point, *, last: bool = False) -> None:
    if "connect" in point.errors and point.errors.keys() <= _GONE and (not point.requests.ok or last):
        raise MeasurementError(
            f"The server stopped answering at {point.load} ({point.error_messages['connect']}). "
            "Once it is back, the same command with --resume and --out goes on."
        )


def _tripped(rule: Rule, point: Point) -> bool:
    value = failed_share(point) if rule.metric == ERRORS else point.figure(rule.key)
    return point.requests.ok == 0 if value is None else rule.holds(value)
