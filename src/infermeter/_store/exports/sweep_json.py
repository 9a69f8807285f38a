"""sweep-json: one flat row per level, in seconds."""

import json
from typing import Any

from infermeter._model.record import DEFAULT_COHORT
from infermeter._model.result import Point, Result, Spread
from infermeter._store.exports.rows import flaws, repeat_count
from infermeter._store.imports.sweep_json import FIGURES, SERVER


def render(result: Result) -> str:
    return json.dumps([_row(point) | {"kind": result.kind} for point in result.points], indent=2) + "\n"


def _row(point: Point) -> dict[str, Any]:
    counts, repeats = point.requests, repeat_count(point)
    row = {"requests": point.load.level, "repeats": repeats, "completed": counts.ok, "errors": counts.failed}
    row |= {name: point.server.get(name) for name in SERVER}
    for column, (key, scale) in FIGURES.items():
        value = point.figure(key)
        spread = point.spread.get(key) or (Spread(min=value, max=value) if repeats == 1 else Spread())
        for end, figure in (("", value), ("_min", spread.min), ("_max", spread.max)):
            row[column + end] = None if figure is None else figure / scale
    # Only what a plain sweep of bursts leaves unsaid, and without which a row would mislead.
    extra: dict[str, Any] = {
        "shape": point.load.shape if point.load.shape != "burst" else None,
        "cohort": point.cohort if point.cohort != DEFAULT_COHORT else None,
        "config": point.config or None,
    }
    extra |= {name: getattr(point.load, name) for name in ("arrival", "max_in_flight", "client_rate")} | flaws(point)
    extra |= {name: n for name in ("input_tokens", "output_tokens") if isinstance(n := point.workload.get(name), int)}
    return row | {name: value for name, value in extra.items() if value is not None}
