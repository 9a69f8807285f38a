"""The charts of an observation: its replicas, the distributions of its pools, and time series."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from itertools import accumulate

from infermeter._model.errors import InputError
from infermeter._model.observation import (
    OBSERVED_DISTRIBUTIONS,
    Group,
)
from infermeter._model.result import Result
from infermeter._model.telemetry import SERIES
from infermeter._report.chart import Axis, Chart, Dot, Line
from infermeter._report.point_charts import trace
from infermeter._report.wording import figure, number, numeric, quantity, titled

_MOST_LINES = 12
_TRACE_NOTE = "Interpolated within buckets: a flat line may only mean that all values lie in the first one."
_TICK_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)


def observation_charts(result: Result) -> Iterator[Chart]:
    colours = {pool.name: colour for colour, pool in enumerate(result.pools)}
    if len(result.replicas) > 1:
        yield _replica_chart(result.replicas, colours)
    for name in ("ttft_ms", "e2e_ms", "input_tokens", "output_tokens"):
        yield _cumulative_chart(result.pools, name)


def observation_strips(result: Result) -> Iterator[Chart]:
    """A line per replica where there are few; else one per pool."""
    if not (observation := result.observation):
        return
    traced = [replica for replica in result.replicas if replica.series]
    groups = traced if 0 < len(traced) <= _MOST_LINES else result.pools[:_MOST_LINES]
    seconds = observation.duration_s or 1
    try:
        start = datetime.fromisoformat(observation.start)
    except ValueError:
        raise InputError(f"The result is damaged: observation.start is {observation.start!r}, not a time.") from None

    def when(time: float) -> str:
        form = "%H:%M:%S" if seconds < 600 else "%H:%M" if seconds <= 86400 else "%d %b %H:%M"
        return (start + timedelta(seconds=time)).strftime(form)

    step = next((step for step in _TICK_STEPS_S if seconds / step <= 4), 86400 * int(seconds / 86400 / 4 + 1))
    first = -(start.hour * 3600 + start.minute * 60 + start.second) % min(step, 86400)
    ticks = [(float(time), when(time).removesuffix(" 00:00")) for time in range(first, int(seconds) + 1, step)]
    for key, (label, unit) in SERIES.items():
        lines = [
            trace(group.name, group.series.get(key, []), colour, when=when, step=observation.step_s)
            for colour, group in enumerate(groups)
        ]
        x = Axis("Time", extent=(0, seconds), ticks=ticks)
        yield Chart(titled(label, unit), x, Axis("", unit), lines, note=_TRACE_NOTE * ("_p95" in key), strip=True)


def _replica_chart(replicas: Sequence[Group], colours: Mapping[str, int]) -> Chart:
    pools: dict[str, list[Dot]] = {}
    for replica in replicas:
        rate, ttft = figure(replica.metrics, "request_rps"), figure(replica.metrics, "ttft_ms.mean")
        if rate is not None and ttft is not None:
            tip = f"{replica.name}\n{quantity(rate, 'requests/s')}\nTTFT mean: {quantity(ttft, 'ms')}"
            label = replica.name if len(replicas) <= _MOST_LINES and len(replica.name) < 24 else ""
            pools.setdefault(replica.pool or "", []).append(Dot(rate, ttft, tip, label))
    lines = [Line(name, "dots", dots, colours.get(name, 0)) for name, dots in pools.items()]
    return Chart(
        "Replicas: TTFT against load", Axis("Load", "requests/s"), Axis("TTFT mean", "ms", may_log=True), lines
    )


def _cumulative_chart(pools: Sequence[Group], name: str) -> Chart:
    """Drawn only at the buckets' bounds, where it is exact."""
    (label, unit), lines = OBSERVED_DISTRIBUTIONS[name], []
    for colour, pool in enumerate(pools[:_MOST_LINES]):
        if (buckets := pool.buckets.get(name)) and (total := sum(buckets.counts)):
            shares = [below / total for below in accumulate(buckets.counts)]
            dots = [
                Dot(bound, share, f"{pool.name}\n{number(share, 'share')} up to {quantity(bound, unit)}")
                for bound, share, before, after in zip(buckets.bounds, shares, [0, *shares], shares[1:], strict=False)
                if numeric(bound) and after > 0 and before < 1 - 1e-9
            ]
            lines.append(Line(pool.name, "curve", dots, colour))
    y = Axis("Requests up to that value", "share", extent=(0, 1))
    return Chart(f"{label}, by pool", Axis(label, unit, may_log=True), y, lines)
