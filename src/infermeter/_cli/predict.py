from pathlib import Path

from infermeter._cli import groups
from infermeter._cli.output import OutputGroup, present


def main(
    model: Path,
    /,
    *,
    load: groups.LoadGroup = None,
    extent: groups.ExtentGroup = None,
    workload: groups.WorkloadGroup = None,
    judging: groups.JudgingGroup = None,
    seed: int = 0,
    output: OutputGroup = None,
) -> int:
    """Give the result that run would give, with an interval for every figure.

    Args:
        model: What fit wrote.
        seed: Of the simulated arrivals and lengths.
    """
    from infermeter._studies.planning.predict import predict

    flags = groups.merged(load, extent, workload, judging, {"seed": seed}, output)
    return present(*predict(model, flags), json=flags.get("json", False))
