"""The CSV that perf_analyzer's -f writes. Its times are in microseconds."""

import re
from itertools import islice
from pathlib import Path

from infermeter._io.table import Row, Table, open_table
from infermeter._model.errors import InputError
from infermeter._model.result import Point
from infermeter._store.imports.run import MAX_RUNS, Run, load, other_figures

COLUMNS = ("Inferences/Second", "Client Send", "Client Recv", "p50 latency", "p99 latency", "Request Rate")
_NETWORK = "Network+Server Send/Recv"
_STAGES = (
    "Client Send",
    _NETWORK,
    "Server Queue",
    "Server Compute Input",
    "Server Compute Infer",
    "Server Compute Output",
    "Server Cache Hit",
    "Server Cache Miss",
    "Client Recv",
)


def read(path: Path) -> list[Run]:
    with open_table(path, COLUMNS) as table:
        if table.column("Concurrency", "Request Rate") is None or table.column("Inferences/Second") is None:
            raise InputError("It lacks Inferences/Second, or the load: Concurrency or Request Rate.")
        return [Run(point=_point(table, row)) for row in islice(table, MAX_RUNS + 1)]


def _point(table: Table, row: Row) -> Point:
    # Microseconds written without separators show that 153.438 has none either.
    ungrouped = any(re.fullmatch(r"\d{4,}", text.strip()) for text in row[1])

    def cell(name: str, *, whole: bool = True) -> float | None:
        if (place := table.column(name)) is None or not (text := row[1][place].strip()):
            return None
        if ungrouped and re.fullmatch(r"\d{1,9}[.,]\d+", text):
            return float(text.replace(",", "."))
        if (value := table.number(row, place, whole=whole)) < 0:
            raise table.error(row, place, "is negative")
        return value

    def milliseconds(*names: str) -> dict[str, float]:
        return {name: value / 1000 for name in names if (value := cell(name)) is not None}

    stages = milliseconds(*_STAGES)
    e2e = {name[:3]: value for name, value in milliseconds(*(f"p{p} latency" for p in (50, 90, 95, 99))).items()}
    # The network's share is what the other stages leave of the mean, unless they leave nothing.
    if mean := milliseconds("Avg latency").get("Avg latency") or (stages.get(_NETWORK) and sum(stages.values())):
        e2e["mean"] = mean
    concurrency, rate = cell("Concurrency"), cell("Request Rate", whole=False)
    inferences = cell("Inferences/Second", whole=False) or 0
    # An inference is one sample of a batch. The batch size is not stated, but the load implies the request rate.
    latency_s = (e2e.get("mean") or e2e.get("p50") or 0) / 1000
    batch = max(
        1, round(inferences * latency_s / concurrency if concurrency else inferences / (rate or inferences or 1))
    )
    return Point(
        load=load("concurrency", concurrency) if rate is None else load("rate", rate),
        metrics={"e2e_ms": e2e, "request_rps": inferences / batch, "inputs_per_s": inferences},
        server={"mean_queue_ms": stages["Server Queue"]} if "Server Queue" in stages else {},
        client=other_figures(stages_ms=stages, response_throughput=cell("Response Throughput", whole=False)),
    )
