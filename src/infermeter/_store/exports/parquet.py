"""Parquet, written in batches so that memory stays flat."""

from itertools import islice
from typing import BinaryIO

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
