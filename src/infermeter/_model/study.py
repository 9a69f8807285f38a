"""What a tuning study adds to a result."""

from typing import Any

from msgspec import Struct


class FailedTrial(Struct, frozen=True, kw_only=True):
    config: dict[str, Any]
    cause: str  # did_not_start, out_of_memory, hung, died or all_failed
    message: str
    log: str | None = None  # relative to the result folder


class Recommendation(Struct, frozen=True, kw_only=True):
    """The setting with the most throughput among those that meet the cohort's SLO."""

    cohort: str
    point: int  # its place in the result's points
    command: str | None = None  # launches it
    ties: list[int] = []  # points within noise of it


class Study(Struct, frozen=True, kw_only=True):
    latency: str = "e2e_ms.p50"  # the two objectives, by dotted key
    throughput: str = "output_tps"
    per_gpu: bool = False  # throughput is divided by each point's config["gpus"]
    search: str | None = None  # grid or optuna; None if imported
    settings: int | None = None  # how many the space holds
    ties: list[int] = []  # points off the front, but within noise of one on it
    recommended: list[Recommendation] = []
    failed: list[FailedTrial] = []
