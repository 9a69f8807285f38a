"""The groups of flags that several commands share."""

from typing import Annotated, Any

from cyclopts import Group, Parameter

from infermeter._model.capacity import SearchFlags
from infermeter._model.flags import ClientFlags
from infermeter._model.load import ExtentFlags, LoadFlags
from infermeter._model.plan import DemandFlags, FleetFlags
from infermeter._model.slo import JudgingFlags
from infermeter._model.sweep import BudgetFlags, SweepFlags
from infermeter._model.target import TargetFlags
from infermeter._model.telemetry import TelemetryFlags
from infermeter._model.tensors import TensorFlags
from infermeter._model.workload import WorkloadFlags


def group(name: str) -> Parameter:
    """Spreads a TypedDict's keys out as flags under this heading. Headings keep the order of their making."""
    return Parameter(name="*", group=Group.create_ordered(name))


Url = Annotated[str, Parameter(help="The server, with or without scheme, /v1 or the full route.")]
SearchGroup = Annotated[SearchFlags | None, group("Search")]
DemandGroup = Annotated[DemandFlags | None, group("Demand (a rate, --trace or --like)")]
FleetGroup = Annotated[FleetFlags | None, group("Fleet")]
LoadGroup = Annotated[LoadFlags | None, group("Load (one shape)")]
ExtentGroup = Annotated[ExtentFlags | None, group("Extent")]
SweepGroup = Annotated[SweepFlags | None, group("Sweep")]
WorkloadGroup = Annotated[WorkloadFlags | None, group("Workload")]
TensorGroup = Annotated[TensorFlags | None, group("Tensors")]
JudgingGroup = Annotated[JudgingFlags | None, group("Judging")]
TargetGroup = Annotated[TargetFlags | None, group("Target")]
TelemetryGroup = Annotated[TelemetryFlags | None, group("Telemetry")]
BudgetGroup = Annotated[BudgetFlags | None, group("Budget")]
ClientGroup = Annotated[ClientFlags | None, group("Client")]


def merged(*groups: Any) -> Any:
    """The flags of all groups in one dict."""
    return {name: value for flags in groups for name, value in (flags or {}).items()}
