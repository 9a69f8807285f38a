"""The answer of `plan`."""

from msgspec import Struct


class Plan(Struct, frozen=True, kw_only=True):
    replicas: int | None
