"""The flags and the answer of `plan`."""

from typing import Literal, TypedDict

from msgspec import Struct

Routing = Literal["round-robin", "least-loaded", "random", "sticky"]


class DemandFlags(TypedDict, total=False):
    rate: str | float
    """Requests per second, to the whole fleet."""
    arrival: str
    """Gaps of --rate: poisson (default), constant or gamma:SHAPE."""
    speed: str | float
    """The demand is --trace, this many times as fast as it was recorded."""


class FleetFlags(TypedDict, total=False):
    routing: str
    """round-robin (default), least-loaded, random, or sticky: a conversation stays on one replica."""
    spare: int
    """Replicas on top of those that the SLO needs, for failures and rollouts (default 0)."""
    gpu_hour_price: float
    """The price of one GPU for one hour, in any currency."""
    gpus_per_replica: float
    """GPUs that one replica takes, for the count and the cost (default 1)."""


class Range(Struct, frozen=True):
    """The likeliest value and its 95% interval. None is unbounded: no number of replicas would do."""

    value: float | None
    low: float | None
    high: float | None


class Plan(Struct, frozen=True, kw_only=True):
    replicas: int | None  # spares included; None if no number of replicas meets the SLO
    replicas_low: int | None = None
    replicas_high: int | None = None  # None if the slow end of the model's interval misses the SLO at any size
    spare: int = 0
    routing: Routing = "round-robin"
    demand_rps: float | None = None
    replica_rps: float | None = None  # what each replica gets, with the spares out of service
    gpus: int | None = None
    cost_per_hour: Range | None = None
    cost_per_million_output_tokens: Range | None = None
    cost_per_million_tokens: Range | None = None  # input and output together
    confirm: str | None = None  # the `run` command that would test the answer
