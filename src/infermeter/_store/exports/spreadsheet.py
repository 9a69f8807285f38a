"""CSV that a spreadsheet can open without running any of it."""

import csv
import io
from typing import Any, BinaryIO

from infermeter._store.exports.rows import Rows


def write_csv(table: Rows, file: BinaryIO) -> None:
    columns = [name for name, kind in table.columns.items() if kind is not list]
    text = io.TextIOWrapper(file, encoding="utf-8", errors="backslashreplace", newline="")
    writer = csv.writer(text)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(name)) for name in columns] for row in table.rows)
    text.detach()


def _cell(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # or it would be taken for a formula
    return value
