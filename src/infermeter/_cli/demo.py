from infermeter._cli.output import DONE, GATE_FAILED, NOT_JUDGED, OutputGroup, listening, present


def main(*, output: OutputGroup = None) -> int:
    """Try it with no server: sweep the simulated one, say why it saturates, and find its capacity."""
    from infermeter._studies.demo import demo

    flags = output or {}
    with listening() as listener:
        saved = demo(flags, listener)
    status = present(*saved, json=flags.get("json", False))
    return DONE if status in (GATE_FAILED, NOT_JUDGED) else status  # the SLO is the demo's own, not a gate
