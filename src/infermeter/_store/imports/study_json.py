"""study-json: one row per engine, setting and cohort."""

import hashlib
import json
from typing import Any

from infermeter._model.errors import InputError
from infermeter._model.load import Shape
from infermeter._model.note import Note
from infermeter._model.record import DEFAULT_COHORT
from infermeter._model.result import Point
from infermeter._model.slo import parse_figure
from infermeter._model.study import Study
from infermeter._store.imports.run import SHAPES, Run, kind_of, lengths, load, number, put

SCHEMA_VERSION = 1
CHECKSUM_METHOD = "SHA-256 of rows as ASCII JSON, keys sorted, no spaces"
COMPLETE = "COMPLETE"
# What a column holds where the file does not say; a bare latency is the mean, as in a typed-in table.
_DEFAULT_METRICS = {"latency": "e2e_ms.mean", "throughput": "output_tps", "ttft": "ttft_ms.mean"}
_NO_RANKING = Note(
    "no_engine_ranking",
    "These figures are simulated, not measured. They support no ranking of engines: measure those with tune.",
)


def checksum(rows: Any) -> str:
    return hashlib.sha256(json.dumps(rows, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def looks_like(document: Any) -> bool:
    return isinstance(document, dict) and {"schemaVersion", "rows"} <= document.keys()


def read(document: dict[str, Any]) -> list[Run]:
    if (number(document, "schemaVersion") or 0) > SCHEMA_VERSION:
        raise InputError(f"Its schemaVersion is {document['schemaVersion']}, newer than this one. Upgrade infermeter.")
    stated = _DEFAULT_METRICS | (document.get("metrics") or {})
    keys = {column: _key(stated[column]) for column in _DEFAULT_METRICS}
    declared = {name: document.get(name) for name in ("description", "seed", "formula")}
    declared |= {"declared_sha256": document.get("sha256"), "sources": document.get("provenance")}
    notes = []
    if document.get("sha256Method") == CHECKSUM_METHOD and checksum(document["rows"]) != document.get("sha256"):
        notes.append(Note("checksum_differs", "A study's rows do not match its checksum: they changed after export."))
    runs = []
    for index, row in enumerate(document["rows"], 1):
        try:
            kind, point = kind_of(row.get("kind") or document.get("kind")), _point(row, keys)
        except InputError as error:
            raise InputError(f"row {index}: {error}") from None
        if kind_of(document.get("kind") or kind) not in (kind, "measured"):
            raise InputError(f"row {index} says that it is {kind}, but the file says {document['kind']}. Correct one.")
        runs.append(
            Run(
                point=point,
                kind=kind,
                settings={name: row.get(name) for name in ("model", "gpu")},
                declared=declared,
                notes=[*notes, _NO_RANKING] if kind == "simulated" else notes,
                study=Study(latency=keys["latency"], throughput=keys["throughput"]),
            )
        )
    return runs


def _key(text: str) -> str:
    name, _, statistic = text.partition(".")
    return ".".join(filter(None, parse_figure(name, statistic or None, "metrics")))


def _point(row: dict[str, Any], keys: dict[str, str]) -> Point:
    state = str(row.get("state") or COMPLETE).upper()
    metrics: dict[str, Any] = {}
    for column, key in keys.items():
        if state == COMPLETE and (value := number(row, column)):
            put(metrics, key, value)
    shape: Shape = next((shape for shape in SHAPES if row.get(shape) is not None), "concurrency")
    engine = {"engine": row["engine"]} if row.get("engine") else {}
    return Point(
        load=load(shape, number(row, shape)),
        cohort=str(row.get("cohort") or row.get("workload") or DEFAULT_COHORT),
        config=engine | (row.get("configuration") or {}),
        workload=lengths(number(row, "inputTokens"), number(row, "outputTokens")),
        metrics=metrics,
        client={"row": {name: row[name] for name in ("id", "workload", "state") if name in row}},
        valid=False if row.get("valid") is False else None,
        complete=state == COMPLETE,
    )
