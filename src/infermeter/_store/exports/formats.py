"""Chooses the format, and writes the file whole or not at all."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from infermeter._model.errors import InputError, unknown
from infermeter._model.result import Result
from infermeter._store.exports import junit, markdown, spreadsheet, study_json, sweep_json, vllm_json
from infermeter._store.exports.parquet import write_parquet
from infermeter._store.exports.rows import record_rows, summary_rows
from infermeter._store.folder import RECORDS, RESULT, load_result, read_records

_TABLES = {"csv": spreadsheet.write_csv, "parquet": write_parquet}
_OF_POINTS: dict[str, Callable[[Result], str]] = {
    "junit": junit.render,
    "vllm-json": vllm_json.render,
    "sweep-json": sweep_json.render,
    "study-json": study_json.render,
}
FORMATS = (*_TABLES, "markdown", *_OF_POINTS)
_BY_SUFFIX = {"csv": "csv", "parquet": "parquet", "md": "markdown", "xml": "junit"}
_SPELLINGS = {"md": "markdown", "junit-xml": "junit", "vllm": "vllm-json"}


def export(path: Path, format: str | None, out: Path | None, *, records: bool = False) -> None:
    """Without `out`, to stdout."""
    name = _format_name(format, out)
    if records and name not in _TABLES:
        raise InputError(f"--records gives a table, so it needs --format csv or parquet, not {name}.")
    if name == "parquet" and out is None:
        raise InputError("Parquet is not text. Name a file with --out.")
    result = load_result(path)
    if records and next(read_records(path), None) is None:
        raise InputError(f"{path} holds no records of single requests. Leave --records out to export its summary.")
    if name in _OF_POINTS and not result.points:
        raise InputError(f"{path} has no points, which {name} is made of. Use --format csv, parquet or markdown.")
    own = [path, *((path if path.is_dir() else path.parent) / file for file in (RESULT, RECORDS))]
    if out and out.resolve() in [file.resolve() for file in own]:
        raise InputError(f"{out} is part of the result, which is never overwritten. Choose another --out.")

    def write(file: BinaryIO) -> None:
        if name in _TABLES:
            _TABLES[name](record_rows(result, path) if records else summary_rows(result), file)
        else:
            file.write(_OF_POINTS.get(name, markdown.render)(result).encode(errors="backslashreplace"))

    if out is None:
        write(sys.stdout.buffer)
    else:
        write_whole(out, write)


def write_whole(out: Path, write: Callable[[BinaryIO], object]) -> None:
    """An error on the way leaves an earlier file as it was. `out` may be a link or a device, so it is not replaced."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=out.parent if os.access(out.parent, os.W_OK) else None) as draft:
            write(draft)
            draft.seek(0)
            with out.open("wb") as file:
                shutil.copyfileobj(draft, file)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from None


def _format_name(format: str | None, out: Path | None) -> str:
    name = format.lower() if format else _BY_SUFFIX.get(out.suffix[1:].lower() if out else "")
    if name is None:
        raise InputError(f"Choose a --format: {', '.join(FORMATS)}.")
    if (name := _SPELLINGS.get(name, name)) not in FORMATS:
        raise unknown("--format", name, FORMATS)
    return name
