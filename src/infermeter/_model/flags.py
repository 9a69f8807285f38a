"""The flags of `run` and `capacity`, which are also the keyword arguments of the Python API."""

from pathlib import Path
from typing import TypedDict

from infermeter._model.capacity import SearchFlags
from infermeter._model.load import ExtentFlags, LoadFlags
from infermeter._model.slo import JudgingFlags
from infermeter._model.sweep import BudgetFlags, SweepFlags
from infermeter._model.target import TargetFlags
from infermeter._model.telemetry import TelemetryFlags
from infermeter._model.tensors import TensorFlags
from infermeter._model.workload import WorkloadFlags


class ClientFlags(TypedDict, total=False):
    seed: int
    """Replays a run's prompts and arrivals. Default: a new one, which the result records."""
    workers: str | int
    """Processes that send the load. Default: as many as it needs."""
    ray: str
    """Address of a Ray cluster to send the load from (the ray extra)."""


class FolderFlags(TypedDict, total=False):
    out: Path


class _SendingFlags(
    TargetFlags,
    ExtentFlags,
    WorkloadFlags,
    TensorFlags,
    JudgingFlags,
    TelemetryFlags,
    BudgetFlags,
    ClientFlags,
    FolderFlags,
    total=False,
):
    pass


class RunFlags(_SendingFlags, LoadFlags, SweepFlags, total=False):
    pass


class CapacityFlags(_SendingFlags, SearchFlags, total=False):
    pass
