"""Reads a trace into plain columns of numbers, quickly and in little memory."""

import hashlib
import math
import re
from array import array
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from infermeter._io.table import column_name, open_table
from infermeter._model.errors import InputError
from infermeter._model.lengths import MAX_TOKENS
from infermeter._model.record import Record
from infermeter._workloads.rows import Row, detect_format, embedded, find_key, json_rows, listing, parquet_rows, where
from infermeter._workloads.timestamps import Dates

_TIMES = ("timestamp", "time", "arrival_time", "arrived_at", "offset", "start_time")
_COLUMNS = {
    "time": (*_TIMES, *(f"{name}_{unit}" for name in _TIMES for unit in ("s", "ms", "us", "ns"))),
    "input": (
        *("input_length", "ContextTokens", "Request tokens"),
        *("input_tokens", "prompt_tokens", "input_len", "prompt_len", "num_prefill_tokens"),
    ),
    "output": (
        *("output_length", "GeneratedTokens", "Response tokens"),
        *("output_tokens", "completion_tokens", "output_len", "num_decode_tokens"),
    ),
    "blocks": ("hash_ids",),
}
_FORMATS = {"inputlength": "mooncake", "contexttokens": "azure", "requesttokens": "burstgpt"}
_DATED = re.compile(r"\d\s*[:/-]\d")


class TraceFile:
    """One value per row in each column, in the file's order."""

    def __init__(self, path: Path, asked_columns: dict[str, str]) -> None:
        self.path, self._asked = path, asked_columns
        self._names = {role: (asked_columns[role],) if role in asked_columns else own for role, own in _COLUMNS.items()}
        self.format = "table"
        self.columns: dict[str, str] = {}  # role -> the file's name for it
        self.time_unit: str | None = None  # as the format or the column's name states it
        self.dated = False
        self.times, self.inputs, self.outputs = array("d"), array("i"), array("i")
        self.hash_ids, self.hash_ends = array("q"), array("q")  # row i has hash_ids[hash_ends[i - 1]:hash_ends[i]]
        self.shared = array("i")  # of infermeter's own records, which state a length in place of ids
        self._dates = Dates()
        names = [name for own in self._names.values() for name in own]
        kind = detect_format(path, names)
        if kind in ("json", "parquet"):
            self._read_objects(json_rows(path, [*names, "sent_us"]) if kind == "json" else parquet_rows(path, names))
        else:
            self._read_table([name for role, own in self._names.items() if role != "blocks" for name in own])
        if not self.times:
            raise InputError(f"{path} is empty: it has no requests to replay.")

    def _find_columns(self, keys: Iterable[str], place: int | str) -> None:
        keys = list(keys)
        self.columns = {role: key for role, names in self._names.items() if (key := find_key(keys, names))}
        for role in ("time", "input", *self._asked):
            if role not in self.columns:
                raise InputError(
                    f"{where(self.path, place)}: no {role} column. Found the keys {listing(keys)}; expected one of "
                    f"{listing(self._names[role][:6])}. Name it with --column {role}=NAME."
                )
        self.format = _FORMATS.get(column_name(self.columns["input"]), "table")
        if self.format == "mooncake" and find_key(keys, ["chat_id"]):
            self.format = "bailian"  # Mooncake's columns, in seconds
        stated = re.search(r"(?:[\s_(\[-]|(?<=[a-z])(?=[A-Z]))([MmUuNn]?[Ss])[)\]]?$", self.columns["time"])
        usual = {"mooncake": "ms", "burstgpt": "s", "bailian": "s"}.get(self.format)
        self.time_unit = stated[1].lower() if stated else usual

    def _read_table(self, names: list[str]) -> None:
        with open_table(self.path, names) as table:
            self._find_columns(table.header, table.header_line)
            time, size = (table.column(self.columns[role]) or 0 for role in ("time", "input"))
            output, blocks = (table.column(self.columns.get(role, "\0")) for role in ("output", "blocks"))
            for row in table:
                cells = row[1]
                if not self.times:
                    self.dated = bool(_DATED.search(cells[time]))
                try:
                    self.times.append(self._dates.seconds(cells[time]) if self.dated else table.number(row, time))
                    if blocks is not None:
                        self._add_ids(embedded(cells[blocks] or "[]"))
                except ValueError as error:
                    raise table.error(
                        row, time if len(self.times) == len(self.inputs) else blocks or 0, str(error)
                    ) from None
                for column, values in ((size, self.inputs), (output, self.outputs)):
                    if column is not None:
                        if not 0 <= (tokens := table.number(row, column, whole=True)) <= MAX_TOKENS:
                            raise table.error(row, column, f"is not a count of tokens from 0 to {MAX_TOKENS:,}")
                        values.append(int(tokens))

    def _read_objects(self, rows: Iterator[Row]) -> None:
        if (first := next(rows, None)) is None:
            return
        if isinstance(first[1], dict) and "sent_us" in first[1]:
            self._read_records(chain([first], rows))
            return
        self._find_columns(first[1] if isinstance(first[1], dict) else (), first[0])
        time, size, output, blocks = map(self.columns.get, _COLUMNS)
        for place, row in chain([first], rows):
            key = time
            try:
                value = row[key]
                self.times.append(value if type(value) is int and abs(value) < 1e30 else self._time(value))
                self.inputs.append(_tokens(row[key := size]))
                if output:
                    self.outputs.append(_tokens(row[key := output]))
                if blocks:
                    self._add_ids(row.get(key := blocks) or [])
            except (KeyError, TypeError, IndexError):
                found = f"the keys {listing(row)}" if isinstance(row, dict) else repr(str(row)[:40])
                wanted = listing(self.columns.values())
                raise InputError(f"{where(self.path, place)}: found {found}; expected the keys {wanted}.") from None
            except ValueError as error:
                raise InputError(f"{where(self.path, place)}, {key}: {str(row[key])[:60]!r} {error}.") from None

    def _time(self, value: Any) -> float:
        if isinstance(value, datetime) or (isinstance(value, str) and _DATED.search(value)):
            self.dated = True
            return self._dates.seconds(str(value))
        number = embedded(value)
        if type(number) not in (int, float) or not abs(number) < 1e30 or math.isnan(number):
            raise ValueError("is neither a number nor a date")
        return float(number)

    def _add_ids(self, ids: Any) -> None:
        if not isinstance(ids, list):
            raise ValueError("is not a list of block ids")
        try:
            self.hash_ids.fromlist(ids)
        except (TypeError, OverflowError):  # real hashes: text, or numbers of 64 bits and more
            self.hash_ids.fromlist([_small(block) for block in ids])
        self.hash_ends.append(len(self.hash_ids))

    def _read_records(self, rows: Iterator[Row]) -> None:
        """Each request at the time that it was due; the measurements of a sweep follow one another."""
        self.format, self.time_unit = "infermeter", "us"
        measurement, start, latest = None, 0, 0
        for place, row in rows:
            try:
                record = msgspec.convert(row, Record)
                if record.warmup:
                    continue
                self.inputs.append(_tokens(record.input_tokens or record.asked_input_tokens or 0))
                received = record.output_tokens if record.status == "ok" else None
                self.outputs.append(_tokens(received or record.asked_output_tokens or 0))
                self.shared.append(_tokens(record.shared_tokens or record.cached_tokens or 0))
            except ValueError as error:
                raise InputError(f"{where(self.path, place)} is not one of infermeter's records: {error}.") from None
            if record.measurement != measurement:
                measurement, start = record.measurement, latest
            self.times.append(start + record.sent_us - record.wait_us - record.send_lag_us)
            latest = max(latest, start + record.sent_us + record.end_us)


def _tokens(value: Any) -> int:
    if type(value) is int and 0 <= value <= MAX_TOKENS:
        return value
    number = embedded(value)
    if type(number) not in (int, float) or not 0 <= number <= MAX_TOKENS or number % 1:
        raise ValueError(f"is not a count of tokens from 0 to {MAX_TOKENS:,}")
    return int(number)


def _small(block: object) -> int:
    if isinstance(block, int | float) and abs(block) < 2**63 and block == int(block):
        return int(block)
    return int.from_bytes(hashlib.sha256(ascii(block).encode()).digest()[:8], signed=True)
