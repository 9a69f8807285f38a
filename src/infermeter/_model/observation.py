"""What an observation of production holds in place of points."""

from typing import Any

from msgspec import Struct


class Group(Struct, frozen=True, kw_only=True):
    """A replica, or a pool of them."""

    name: str
    pool: str | None = None
    metrics: dict[str, Any] = {}


class Observation(Struct, frozen=True, kw_only=True):
    start: str
    end: str
