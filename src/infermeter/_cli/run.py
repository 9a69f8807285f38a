from typing import Annotated

from infermeter._cli import groups
from infermeter._cli.output import OutputGroup, listening, present
from infermeter._model.sweep import BudgetFlags, SweepFlags

BudgetGroup = Annotated[BudgetFlags | None, groups.group("Budget")]


def main(
    url: groups.Url,
    /,
    *,
    load: groups.LoadGroup = None,
    extent: groups.ExtentGroup = None,
    sweep: Annotated[SweepFlags | None, groups.group("Sweep")] = None,
    workload: groups.WorkloadGroup = None,
    judging: groups.JudgingGroup = None,
    target: groups.TargetGroup = None,
    telemetry: groups.TelemetryGroup = None,
    budget: BudgetGroup = None,
    client: groups.ClientGroup = None,
    output: OutputGroup = None,
) -> int:
    """Send load and measure; a list of levels makes it a sweep."""
    from infermeter._studies.run import run

    flags = groups.merged(load, extent, sweep, workload, judging, target, telemetry, budget, client, output)
    with listening() as listener:
        saved = run(url, flags, listener)
    return present(*saved, json=flags.get("json", False))
