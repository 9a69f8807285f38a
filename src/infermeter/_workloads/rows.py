"""The rows of a dataset or a trace, whichever way the file stores them."""

import json
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from infermeter._io.table import MAX_TITLE_LINES, column_name, find_header
from infermeter._io.text import json_values, open_text
from infermeter._model.errors import InputError, import_extra

Place = int | str  # a line, or words such as "row 3"
Row = tuple[Place, Any]
_BY_SUFFIX = {"jsonl": "json", "ndjson": "json", "json": "json", "csv": "csv", "tsv": "csv", "parquet": "parquet"}
_WRAPPERS = ("data", "rows", "items", "prompts", "questions", "queries", "texts")
_PACKED = ("gz", "zip", "zst", "bz2", "xz", "xlsx", "xls", "ods", "arrow")


def where(path: Path, place: Place) -> str:
    return f"{path}, line {place}" if isinstance(place, int) else f"{path}, {place}"


def listing(names: Iterable[object]) -> str:
    shown = [repr(str(name)[:40]) for name in names]
    return ", ".join(shown[:12]) + (" and more" if len(shown) > 12 else "") or "none"


def find_key(keys: Iterable[str], names: Iterable[str]) -> str | None:
    """The key that is the first of these names, in any letter case or spacing."""
    spelt = {column_name(key): key for key in keys}
    return next((spelt[name] for name in map(column_name, names) if name in spelt), None)


def detect_format(path: Path, columns: Collection[str]) -> str:
    """json (with JSON Lines), csv, parquet or text: by the name's ending, or else by the first line."""
    suffix = path.suffix.lower()[1:]
    if suffix in _BY_SUFFIX:
        return _BY_SUFFIX[suffix]
    if suffix in _PACKED:
        raise InputError(f"{path} is a .{suffix} file. Unpack it, or save it as JSONL, CSV or Parquet.")
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise InputError(f"{path} is a pipe or a device, whose format cannot be detected. Save it as a file.")
    with open_text(path) as file:
        first = next((line.strip() for line in file if line.strip()), "")
    if first in ("[", "{") or first.replace(" ", "").startswith(('{"', "[{", '["')):
        return "json"
    delimiters = "\t" if suffix == "txt" else "\t,;"  # prose has commas
    cells = (cell.strip('"') for mark in delimiters if mark in first for cell in first.split(mark))
    return "csv" if find_key(cells, columns) else "text"


def check_header(path: Path, columns: Collection[str], role: str, expected: Iterable[str]) -> None:
    """Refuses a table that has none of these columns, with the flag that mends it."""
    with open_text(path) as file:
        head = [line for line in islice(file, MAX_TITLE_LINES) if line.strip()]
    if head and not find_header(head, columns):
        raise InputError(
            f"{path} has no header with a {role} column. It starts {head[0].strip()[:200]!r}; expected one of "
            f"{listing(expected)}. Add a header, or name the column with --column {role}=NAME."
        )


def json_rows(path: Path, columns: Collection[str]) -> Iterator[Row]:
    """JSON Lines, an array, or an object such as {"data": [...]} around an array."""
    values = json_values(path)
    if (first := next(values, None)) is None:
        return iter(())
    if second := next(values, None):
        return chain([first, second], values)
    document = first[1]
    if isinstance(document, dict) and not find_key(document, columns):
        arrays = [value for key, value in document.items() if _holds_rows(value, key, len(document) == 1)]
        document = arrays[0] if len(arrays) == 1 else document
    if not isinstance(document, list) or (document and isinstance(document[0], dict) and "role" in document[0]):
        return iter([first])
    return ((f"entry {number}", value) for number, value in enumerate(document, 1))


def _holds_rows(value: Any, key: str, alone: bool) -> bool:
    """Texts beside other keys may as well be one row's tags, so their key must say that they are rows."""
    kinds = (dict, str) if alone or find_key([key], _WRAPPERS) else dict
    return isinstance(value, list) and bool(value or alone) and all(isinstance(row, kinds) for row in value)


def parquet_rows(path: Path, columns: Collection[str]) -> Iterator[Row]:
    """Only the known columns are read, if there are any."""
    arrow = import_extra("pyarrow", "parquet", "Reading Parquet")
    parquet = import_extra("pyarrow.parquet", "parquet", "Reading Parquet")
    try:
        with path.open("rb") as stream:
            file = parquet.ParquetFile(stream)
            known = [name for name in file.schema_arrow.names if find_key([name], columns)]
            batches = file.iter_batches(4096, columns=known or None)
            for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
                yield f"row {number}", row
    except (OSError, ValueError, arrow.ArrowException) as error:
        reason = getattr(error, "strerror", None) or str(error)[:200]
        raise InputError(f"Cannot read {path} as Parquet: {reason}") from None


def embedded(value: Any) -> Any:
    """A cell that holds JSON, as that value."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
