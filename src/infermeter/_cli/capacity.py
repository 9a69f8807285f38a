from typing import Annotated

from infermeter._cli import groups
from infermeter._cli.output import OutputGroup, listening, present
from infermeter._cli.run import BudgetGroup
from infermeter._model.capacity import SearchFlags


def main(
    url: groups.Url,
    /,
    *,
    search: Annotated[SearchFlags | None, groups.group("Search")] = None,
    judging: groups.JudgingGroup = None,
    extent: groups.ExtentGroup = None,
    workload: groups.WorkloadGroup = None,
    target: groups.TargetGroup = None,
    telemetry: groups.TelemetryGroup = None,
    budget: BudgetGroup = None,
    client: groups.ClientGroup = None,
    output: OutputGroup = None,
) -> int:
    """Find the highest load that meets every --slo. The extent flags apply to each level tried."""
    from infermeter._studies.capacity import capacity

    flags = groups.merged(search, judging, extent, workload, target, telemetry, budget, client, output)
    with listening() as listener:
        saved = capacity(url, flags, listener)
    return present(*saved, json=flags.get("json", False))
