from infermeter._cli import groups
from infermeter._cli.output import OutputGroup, listening, present


def main(
    url: groups.Url,
    /,
    *,
    load: groups.LoadGroup = None,
    extent: groups.ExtentGroup = None,
    workload: groups.WorkloadGroup = None,
    judging: groups.JudgingGroup = None,
    target: groups.TargetGroup = None,
    telemetry: groups.TelemetryGroup = None,
    client: groups.ClientGroup = None,
    output: OutputGroup = None,
) -> int:
    """Send load and measure; a list of levels makes it a sweep."""
    from infermeter._studies.run import run

    flags = groups.merged(load, extent, workload, judging, target, telemetry, client, output)
    with listening() as listener:
        saved = run(url, flags, listener)
    return present(*saved, json=flags.get("json", False))
