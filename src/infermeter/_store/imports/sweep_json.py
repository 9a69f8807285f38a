"""sweep-json: a list with one flat row per level, in seconds, with the range of the repeats."""

from typing import Any

from msgspec import structs

from infermeter._model.errors import unknown
from infermeter._model.note import Note
from infermeter._model.record import DEFAULT_COHORT
from infermeter._model.result import Point, Spread
from infermeter._store.imports.run import SHAPES, Run, count, counts, find, kind_of, lengths, load, number, put, whole

# column -> our key, and how many of our units make one of the column's
FIGURES = {
    "output_tps": ("output_tps", 1),
    "median_decode_tps": ("decode_tps.p50", 1),
    "median_ttft_s": ("ttft_ms.p50", 1000),
    "p95_ttft_s": ("ttft_ms.p95", 1000),
    "median_e2e_s": ("e2e_ms.p50", 1000),
    "p95_e2e_s": ("e2e_ms.p95", 1000),
}
SERVER = ("peak_running", "peak_waiting", "preemptions", "max_gpu_c")


def looks_like(document: Any) -> bool:
    return isinstance(document, list) and all(
        isinstance(row, dict) and "requests" in row and row.keys() & FIGURES for row in document or [None]
    )


def read(document: list[dict[str, Any]]) -> list[Run]:
    runs = [Run(point=_point(row), kind=kind_of(row.get("kind"))) for row in document]
    lightest = min((run.point for run in runs), key=lambda point: point.load.level or 0)
    speed, first, last = map(lightest.figure, ("decode_tps.p50", "ttft_ms.p50", "e2e_ms.p50"))
    if not (speed and first and last) or last <= first or any("output_tokens" in run.point.workload for run in runs):
        return runs
    tokens = round((last - first) / 1000 * speed + 1)
    message = f"The sweep states no lengths. Its medians at {lightest.load} imply {tokens:,} output tokens a request."
    notes, asked = [Note("derived_length", message)], lengths(None, tokens)
    return [
        structs.replace(run, notes=notes, point=structs.replace(run.point, workload=run.point.workload | asked))
        for run in runs
    ]


def _point(row: dict[str, Any]) -> Point:
    metrics: dict[str, Any] = {}
    spread = {}
    for column, (key, scale) in FIGURES.items():
        value, low, high = (number(row, column + end, scale=scale) for end in ("", "_min", "_max"))
        if not value:
            continue
        put(metrics, key, value)
        if low and high:
            spread[key] = Spread(min=low, max=high)
    if speed := find(metrics, "decode_tps/p50"):
        metrics["tpot_ms"] = {"p50": 1000 / speed}
    if (shape := row.get("shape", "burst")) not in SHAPES:
        raise unknown("shape", str(shape), SHAPES)
    server = {name: number(row, name) for name in SERVER}
    server["max_gpu_c"] = server["max_gpu_c"] or None
    pacing = {"max_in_flight": count(row, "max_in_flight"), "client_rate": number(row, "client_rate")}
    return Point(
        load=load(shape, number(row, "requests"), arrival=str(row.get("arrival") or "") or None, **pacing),
        cohort=str(row.get("cohort") or DEFAULT_COHORT),
        config=dict(row.get("config") or {}),
        workload=lengths(number(row, "input_tokens"), number(row, "output_tokens")),
        requests=counts(count(row, "completed"), count(row, "errors")),
        metrics=metrics,
        spread=spread,
        server={name: None if value is None else whole(value) for name, value in server.items()},
        client={"repeats": count(row, "repeats")},
        valid=False if row.get("valid") is False else None,
        complete=row.get("complete") is not False,
    )
