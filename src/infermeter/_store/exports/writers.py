"""Rows as a CSV or Parquet file, in flat memory."""

import csv
import io
from itertools import islice
from typing import Any, BinaryIO

from infermeter._model.errors import import_extra
from infermeter._store.exports.rows import Rows

_BATCH_ROWS = 10_000


def write_parquet(table: Rows, file: BinaryIO) -> None:
    arrow, parquet = (import_extra(name, "parquet", "Writing Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    types = {str: arrow.string(), int: arrow.int64(), float: arrow.float64(), bool: arrow.bool_()}
    schema = arrow.schema([(name, types.get(kind, arrow.list_(arrow.int64()))) for name, kind in table.columns.items()])
    rows = iter(table.rows)
    with parquet.ParquetWriter(file, schema) as writer:
        while batch := list(islice(rows, _BATCH_ROWS)):
            writer.write_table(arrow.Table.from_pylist(batch, schema))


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
        return f"'{value}"  # or a spreadsheet would run it as a formula
    return value
