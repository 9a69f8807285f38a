"""How a job goes from point to point: repeats, when to stop, and what it may spend."""

from typing import TypedDict

from msgspec import Struct

from infermeter._model.errors import InputError, unknown
from infermeter._model.figures import STATISTICS
from infermeter._model.slo import Rule, parse_rule
from infermeter._model.units import parse_count, parse_number

MAX_REPEATS = 1000
MAX_MEASUREMENTS = 10_000


class SweepFlags(TypedDict, total=False):
    repeats: int
    """Measure each point this many times, for its median, range and 95% interval (default 1)."""
    stop_if: list[str]
    """Skip the higher levels once this is true, such as 'errors>10%' or 'ttft.p95>5s'. Repeatable."""
    resume: bool
    """Continue the sweep in --out, given the same flags; what it finished is kept."""


class BudgetFlags(TypedDict, total=False):
    budget_tokens: int
    """Stop before input and output tokens together pass this; probe and warm-up count."""
    budget: float
    """Stop before the cost passes this, in the currency of the prices."""
    price_in: float
    """Price of a million input tokens. With both prices, the result gives the cost."""
    price_out: float
    """Price of a million output tokens."""


class Budget(Struct, frozen=True, kw_only=True):
    tokens: int | None = None
    amount: float | None = None
    prices: tuple[float, float] | None = None  # of a million input and output tokens

    @property
    def limited(self) -> bool:
        return self.tokens is not None or self.amount is not None

    def cost(self, input_tokens: float, output_tokens: float) -> float | None:
        return (input_tokens * self.prices[0] + output_tokens * self.prices[1]) / 1e6 if self.prices else None

    def share(self, input_tokens: float, output_tokens: float) -> float:
        """How much of the tighter limit these tokens use up."""
        of_tokens = (input_tokens + output_tokens) / self.tokens if self.tokens else 0.0
        return max(of_tokens, (self.cost(input_tokens, output_tokens) or 0) / self.amount if self.amount else 0.0)

    def __str__(self) -> str:
        limits = [f"--budget-tokens {self.tokens}"] if self.tokens else []
        if self.amount:
            limits.append(f"--budget {self.amount:g}")
        return " with ".join(limits)


def parse_budget(flags: BudgetFlags) -> Budget:
    prices = None
    if flags.keys() & {"budget", "price_in", "price_out"}:
        if "price_in" not in flags or "price_out" not in flags:
            raise InputError("A cost needs both --price-in and --price-out, each per million tokens; one may be 0.")
        prices = (
            parse_number(flags["price_in"], "--price-in", zero=True),
            parse_number(flags["price_out"], "--price-out", zero=True),
        )
        if "budget" in flags and not any(prices):
            raise InputError("Both prices are 0, so --budget would never be reached. Use --budget-tokens.")
    return Budget(
        tokens=parse_count(flags["budget_tokens"], "--budget-tokens") if "budget_tokens" in flags else None,
        amount=parse_number(flags["budget"], "--budget") if "budget" in flags else None,
        prices=prices,
    )


def parse_repeats(value: object) -> int:
    if (repeats := parse_count(value, "--repeats")) > MAX_REPEATS:
        raise InputError(f"--repeats {repeats} is past the limit of {MAX_REPEATS:,}.")
    return repeats


def parse_stop_rules(flags: SweepFlags) -> list[Rule]:
    return [_parse_stop_rule(text) for text in flags.get("stop_if", ())]


def _parse_stop_rule(text: str) -> Rule:
    try:
        rule = parse_rule(text)
    except InputError as error:
        raise InputError(str(error).replace("--slo", "--stop-if").replace("p95<500ms", "p95>5s")) from None
    require_statistic(rule.metric, rule.statistic, f"--stop-if {text!r}", needed=rule.per_request)
    return rule


def require_statistic(metric: str, statistic: str | None, place: str, *, needed: bool) -> None:
    """A rule on a finished point can name only the statistics that a point keeps."""
    if needed and not statistic:
        raise InputError(f"{place} needs a statistic, as in {metric.removesuffix('_ms')}.p95.")
    if statistic and statistic not in STATISTICS:
        raise unknown(f"statistic in {place}:", statistic, STATISTICS)
