"""The answer of a capacity search."""

from typing import Literal

from msgspec import Struct

from infermeter._model.load import Shape

# What ended the search from above. Only `slo` makes the level the server's capacity; otherwise it is a lower bound.
Limit = Literal["slo", "max_level", "quota", "unjudged", "stopped"]


class Trial(Struct, frozen=True, kw_only=True):
    """One measurement of the search. A level that was tried twice was being confirmed."""

    level: int | float
    met: bool | None  # None where it could not be judged
    broke: list[str] = []  # the rules as they were written, or "queue" where the queue kept growing
    reason: str = ""  # why it did not pass, in words
    abandoned: bool = False  # ended early, because it had clearly failed


class Capacity(Struct, frozen=True, kw_only=True):
    level: int | float | None  # None if even the lowest level fails
    shape: Shape | None = None
    failing_level: int | float | None = None  # the lowest level above it that did not pass
    limit: Limit = "slo"
    confirmed: bool = False  # it passed again, on new prompts
    trials: list[Trial] = []  # in the order tried
