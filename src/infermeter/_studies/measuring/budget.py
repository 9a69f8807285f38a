"""Keeps a job within its budget, by working out the most that a measurement can cost before it is sent."""

import itertools
import math
from collections.abc import Iterator

from msgspec import structs

from infermeter._load.schedule import mean_rate, planned_requests
from infermeter._model.errors import InputError
from infermeter._model.load import Load
from infermeter._model.record import Record
from infermeter._model.request import Request, Workload
from infermeter._model.result import Point
from infermeter._model.spec import Ending, Spec
from infermeter._model.sweep import Budget
from infermeter._studies.measuring.bench import Bench

_PRICED_ONE_BY_ONE = 5000  # later requests are drawn alike, so they are priced at the mean and a margin
_MARGIN = 1.05
_NEWS_S = 0.1  # from a request's end until the workers have stopped
_CHARACTERS_PER_TOKEN = 3
_LONGEST_TEMPLATE = 40  # tokens


class BudgetError(InputError):
    """The next step could overspend."""


class Wallet:
    """Make it before the bench is entered, since the probe spends too."""

    def __init__(self, budget: Budget, bench: Bench) -> None:
        self._budget, self._bench = budget, bench
        self._unseen = 0.0  # of the budget: what requests that we hung up on may still be billed
        self._typical = 0.0  # of the budget, per request
        self._overrun = 1.0  # how much more than asked the server has counted
        if budget.limited and bench.target.is_tensor:
            raise InputError("A tensor model has no tokens to budget. Use --requests or --duration.")
        if budget.limited:
            bench.before_trial = self._allow_trial

    def fit(self, spec: Spec, *, shorten: bool) -> Spec:
        """The spec with no more requests than the rest of the budget pays for."""
        if not self._budget.limited:
            return spec
        workload, extent = self._bench.workload(spec), spec.extent.settled(spec.load)
        wanted = planned_requests(spec.load, extent, workload) or extent.requests or math.inf
        warmups = extent.warmup_requests or math.ceil((extent.warmup_s or 0) * mean_rate(spec.load, workload))
        warming = (self._share(workload.request(-1 - number)) for number in range(warmups))
        _, spent = _affordable(warming, warmups, math.inf, _PRICED_ONE_BY_ONE)
        one_by_one = math.inf if spec.load.shape == "trace" else _PRICED_ONE_BY_ONE
        count, cost = _affordable(map(self._share, _requests(workload)), wanted, self._left - spent, one_by_one)
        self._typical = cost / max(1, count)
        if count >= wanted:
            return spec
        seats = 1 if spec.load.shape in ("rate", "trace") else int(spec.load.level or 1)
        count -= count % seats if spec.load.shape == "burst" else 0
        if count < seats or not (shorten or wanted == math.inf):
            raise BudgetError(f"{self._budget} does not leave enough for {spec.load} ({self._spent} so far).")
        return structs.replace(spec, extent=structs.replace(extent, requests=int(count)))

    def meter(self, spec: Spec, *, capped: bool) -> "Meter":
        requests = spec.extent.requests if capped else None
        return Meter(self._budget, self._left, requests, spec.load)

    def settle(self, point: Point, meter: "Meter") -> None:
        self._unseen += hung_up(point) * self._typical
        self._overrun = max(self._overrun, meter.overrun)

    @property
    def _spent(self) -> str:
        spent = self._bench.input_tokens, self._bench.output_tokens
        amount = self._budget.cost(*spent)
        tokens = f"{spent[0]:,} input and {spent[1]:,} output tokens"
        return tokens if amount is None else f"{tokens}, costing {amount:,.{2 if amount >= 10 else 4}f}"

    def cost(self) -> dict[str, float | None] | None:
        """For the result, if a budget or a price was given."""
        spent = self._bench.input_tokens, self._bench.output_tokens
        cost = {"input_tokens": spent[0], "output_tokens": spent[1], "amount": self._budget.cost(*spent)}
        return cost if self._budget != Budget() else None

    @property
    def _left(self) -> float:
        return 1 - self._unseen - self._budget.share(self._bench.input_tokens, self._bench.output_tokens)

    def _share(self, request: Request) -> float:
        guess = request.input_tokens or len(request.prompt) / _CHARACTERS_PER_TOKEN
        input_tokens = 1.01 * guess + 1 if request.input_exact else 1.25 * guess + _LONGEST_TEMPLATE
        return self._overrun * self._budget.share(input_tokens, request.output_tokens or 0)

    def _allow_trial(self, request: Request) -> None:
        if self._share(request) > self._left:
            raise BudgetError(
                f"{self._budget} does not cover the probe ({self._spent} so far). Raise it, or give --no-probe."
            )


class Meter:
    """A watch for what the plan cannot foresee: a server that counts or sends more tokens than were asked for."""

    def __init__(self, budget: Budget, left: float, cap: int | None, load: Load) -> None:
        self._budget, self._left, self._cap, self._load = budget, left, cap, load
        self._spent = self._asked = 0.0
        self._ended = self._measured = 0
        self.stopped = False

    @property
    def overrun(self) -> float:
        return self._spent / self._asked if self._asked else 1.0

    def __call__(self, record: Record) -> Ending | None:
        self._ended += 1
        self._measured += not record.warmup
        self._spent += self._budget.share(record.input_tokens or 0, record.output_tokens or 0)
        asked_input = record.asked_input_tokens or record.input_tokens or 0
        self._asked += self._budget.share(asked_input, record.asked_output_tokens or 0)
        seconds = max(record.end_us / 1e6, 1e-3)
        rate = self._load.rate or (self._load.level or 1) / seconds
        ahead = (2 * rate * (seconds + _NEWS_S) + 1) * self._spent / self._ended
        self.stopped = self._measured == self._cap or (self.overrun > _MARGIN and self._spent + ahead > self._left)
        return "stopped" if self.stopped else None


def hung_up(point: Point) -> int:
    """The requests that we left, which the server may still work on and bill."""
    return (point.requests.cancelled or 0) + point.errors.get("timeout", 0) + point.errors.get("idle_timeout", 0)


def check_warmup(budget: Budget, spec: Spec) -> None:
    if budget.limited and spec.extent.warmup_s and spec.load.shape in ("concurrency", "burst"):
        raise InputError("In a closed loop, a timed --warmup has no bound on its cost. With a budget, give a count.")


def _requests(workload: Workload) -> Iterator[Request]:
    for conversation in itertools.count():
        for turn in range(workload.requests_before(conversation + 1) - workload.requests_before(conversation)):
            yield workload.request(conversation, ("",) * turn)


def _affordable(costs: Iterator[float], wanted: float, left: float, one_by_one: float) -> tuple[float, float]:
    """How many of the wanted requests fit, and what they cost."""
    count, total = 0, 0.0
    while count < min(wanted, one_by_one):
        if total + (cost := next(costs)) > left:
            return count, total
        count, total = count + 1, total + cost
    if count == wanted or not total:
        return wanted, total
    each = _MARGIN * total / count
    more = wanted - count if left == math.inf else min(wanted - count, (left - total) // each)
    return count + more, total + more * each
