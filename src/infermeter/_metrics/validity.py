"""Whether the figures describe the server or the client. Any note from here makes a point invalid."""

from collections.abc import Iterator, Mapping
from typing import Any

from infermeter._metrics.tally import Tally
from infermeter._model.figures import FIGURES
from infermeter._model.note import Note
from infermeter._model.spec import ClientFacts

RATE_TOLERANCE = 0.02
LAG_SHARE = 0.05  # of a closed loop's time
_BUSY_SHARE = 0.95
_REMEDY = "Give infermeter a core of its own or add --workers; `infermeter doctor` shows what this machine can do."


def client_faults(tally: Tally, metrics: Mapping[str, Any], client: ClientFacts | None) -> Iterator[Note]:
    if late := _late_sends(tally, metrics):
        yield Note("client_sent_late", f"infermeter sent late: {late}. {_REMEDY}")
    if late := _late_reads(tally):
        yield Note("client_read_late", f"infermeter read late, so {late}. {_REMEDY}")
    if client and (client.cpu_share or 0) > _BUSY_SHARE and (metrics.get("duration_s") or 0) >= 1:
        yield Note("client_cpu", f"infermeter used {client.cpu_share:.0%} of a core, so it set the pace. {_REMEDY}")
    if count := tally.errors["client_sockets"]:
        yield Note(
            "client_sockets",
            f"{count} requests failed because this machine ran out of sockets or ports "
            f"({tally.error_messages['client_sockets']}). Raise `ulimit -n`, or lower the load.",
        )


def rate_held(tally: Tally) -> float:
    """The rate sent as a share of the rate planned; a slip of a few milliseconds is no slip."""
    planned_us, real_us = tally.last_due_us - tally.first_due_us, tally.last_sent_us - tally.first_sent_us
    return planned_us / real_us if real_us > planned_us + 20_000 else 1.0


def _late_sends(tally: Tally, metrics: Mapping[str, Any]) -> str | None:
    lag, e2e = metrics.get("send_lag_ms"), metrics.get("e2e_ms")
    if not lag or not e2e:
        return None
    first_ms = (metrics.get("ttft_ms") or metrics.get("audio_ttfp_ms") or e2e)["p50"]
    if lag["p95"] > max(20, 0.1 * first_ms) or lag["p99"] > max(50, 0.25 * first_ms):
        return f"by {lag['p50']:.1f} ms at p50 and {lag['p99']:.1f} ms at p99"
    if tally.spec.load.shape == "concurrency":
        if lag["mean"] > max(1, LAG_SHARE * e2e["mean"]):
            return f"by {lag['mean']:.1f} ms on average, so fewer requests were in flight than asked"
    elif tally.spec.load.shape != "burst" and rate_held(tally) < 1 - RATE_TOLERANCE:
        slip_ms = (1 - rate_held(tally)) * (tally.last_sent_us - tally.first_sent_us) / 1e3
        if lag["max"] > slip_ms / 2 or lag["mean"] > max(1, LAG_SHARE * e2e["mean"]):
            return f"it held {rate_held(tally):.0%} of the planned rate"
    return None


def _late_reads(tally: Tally) -> str | None:
    """Each late read bounds how early its chunk may have come. Do the percentiles survive those bounds?"""
    if not tally.oddities.counts["late_reads"]:
        return None
    percents = [50.0, 90.0, 95.0, 99.0]
    for metric in ("ttft_ms", "itl_ms", "e2e_ms", "audio_ttfp_ms"):
        if len(earliest := tally.earliest[metric]):
            pairs = zip(
                percents, tally.samples[metric].percentiles(percents), earliest.percentiles(percents), strict=True
            )
            for percent, seen, least in pairs:
                if seen - least > _tolerance_ms(least):
                    return (
                        f"{FIGURES[metric].label} p{percent:g} reads {seen:.1f} ms but may be as low as {least:.1f} ms"
                    )
    return None


def _tolerance_ms(latency_ms: float) -> float:
    """A tenth of the promised millisecond is left for the error that even a timely read has."""
    return 0.9 + 0.03 * max(0.0, latency_ms - 250)
