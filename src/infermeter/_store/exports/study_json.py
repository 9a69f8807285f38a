"""study-json: one row per engine, setting and cohort, with where it came from and a checksum."""

import json
from typing import Any

from infermeter._model.result import Point, Result
from infermeter._model.study import Study
from infermeter._store.imports.study_json import CHECKSUM_METHOD, COMPLETE, SCHEMA_VERSION, checksum

_KINDS = {"simulated": "simulation"}
_DESCRIPTIONS = {
    "measured": "Serving configurations as measured. Rows of different cohorts are not comparable.",
    "simulated": "Simulated serving configurations, not engine benchmarks. No engine ranking is supported.",
    "predicted": "Serving configurations as a fitted model predicts them, not measured.",
}


def render(result: Result) -> str:
    study = result.study or Study()
    latency = _held(result, study.latency, "e2e_ms.mean")
    ttft = _held(result, f"ttft_ms.{latency.partition('.')[2] or 'p50'}", "ttft_ms.mean", "ttft_ms.p50")
    keys = {"latency": latency, "throughput": _held(result, study.throughput, "request_rps"), "ttft": ttft}
    rows = [_row(result, point, number, keys) for number, point in enumerate(result.points, 1)]
    source = result.provenance[0] if len(result.provenance) == 1 else {}
    made = {name: getattr(result, name) for name in ("tool_version", "created", "command", "machine")}
    document = {
        "schemaVersion": SCHEMA_VERSION,
        "kind": _KINDS.get(result.kind, result.kind),
        "description": source.get("description") or _DESCRIPTIONS[result.kind],
        "seed": source.get("seed", result.seed),
        "formula": source.get("formula"),
        "metrics": keys,
        "provenance": {"tool": "infermeter", **made, "sources": result.provenance},
        "rows": rows,
        "sha256": checksum(rows),
        "sha256Method": CHECKSUM_METHOD,
    }
    return json.dumps(document, indent=2) + "\n"


def _held(result: Result, *keys: str) -> str:
    """The first of these figures that the result has."""
    return next((key for key in keys if any(point.figure(key) is not None for point in result.points)), keys[0])


def _row(result: Result, point: Point, number: int, keys: dict[str, str]) -> dict[str, Any]:
    stated = point.client.get("row") or {}
    facts = {"model": result.target.get("model")} | (result.target.get("settings") or {}) | point.config
    row = {
        "id": stated.get("id", f"{point.cohort}-{number:02}"),
        "kind": _KINDS.get(result.kind, result.kind),
        "engine": facts.get("engine") or point.server.get("engine"),
        "workload": stated.get("workload", point.cohort),
        "cohort": point.cohort,
        "model": facts.get("model"),
        "gpu": facts.get("gpu"),
        "inputTokens": _length(point, "input_tokens"),
        "outputTokens": _length(point, "output_tokens"),
        "concurrency": None,
        point.load.shape: point.load.level,
        **{column: point.figure(key) for column, key in keys.items()},
        "configuration": {
            name: value for name, value in point.config.items() if name not in ("engine", "model", "gpu")
        },
        "state": stated.get("state")
        or ("FAIL" if point.requests.ok == 0 else COMPLETE if point.complete else "PRUNED"),
    }
    return row | ({"valid": False} if point.valid is False else {})


def _length(point: Point, name: str) -> float | None:
    asked = point.workload.get(name)
    return asked if isinstance(asked, int | float) else point.figure(f"{name}.mean")
