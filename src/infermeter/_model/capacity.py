"""The answer of a capacity search."""

from msgspec import Struct


class Capacity(Struct, frozen=True, kw_only=True):
    level: int | float | None  # None if even the lowest level fails
