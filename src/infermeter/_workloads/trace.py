"""A trace as requests: its times, its lengths, and text that shares exactly the blocks it says."""

from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from infermeter._model.errors import InputError
from infermeter._model.lengths import parse_lengths
from infermeter._model.note import Note
from infermeter._model.request import Request
from infermeter._model.workload import TIME_UNITS
from infermeter._workloads.draws import Draws
from infermeter._workloads.prefix_tree import ROOT, Integers, PrefixTree, chain_of, grow
from infermeter._workloads.setting import Setting
from infermeter._workloads.trace_file import TraceFile
from infermeter._workloads.words import Piece, derive

_BLOCK_SIZES = (512, 16, 32, 64, 128, 256, 1024, 2048, 4096, 8, 4, 2, 1)  # of equally good ones, the first
_UNIX_TIMES_S = (9e8, 4e9)
_MAX_SPAN_S = 400 * 86400
_MAX_CHAIN_BLOCKS = 256


class Recording(Struct, frozen=True, kw_only=True, weakref=True):
    """The rows that can be sent, in order of time."""

    times_s: NDArray[np.float64]
    inputs: Integers
    outputs: Integers  # 0 where the trace has none
    leaves: Integers
    tree: PrefixTree
    block_tokens: int
    facts: dict[str, Any]
    warnings: list[Note]

    def keeping(self, rows: NDArray[Any]) -> "Recording":
        columns = {name: getattr(self, name)[rows] for name in ("times_s", "inputs", "outputs", "leaves")}
        return structs.replace(self, **columns)


def read_trace(path: Path, time_unit: str | None, block_tokens: int | None, columns: dict[str, str]) -> Recording:
    is_result = path.is_dir() or path.name == "result.json"
    file = TraceFile((path if path.is_dir() else path.parent) / "records.jsonl" if is_result else path, columns)
    warnings: list[Note] = []
    unit = _time_unit(file, time_unit, warnings)
    times, inputs = np.asarray(file.times), np.asarray(file.inputs)
    times = (times - times.min()) * TIME_UNITS[unit]
    if times.max() > _MAX_SPAN_S:
        raise InputError(
            f"{path} spans {times.max() / 86400:,.0f} days, read in {unit}. Check --time-unit and its timestamps."
        )
    outputs = np.asarray(file.outputs) if file.outputs else np.zeros_like(inputs)
    order = np.argsort(times, kind="stable")
    if file.hash_ids:
        counts = np.asarray(file.hash_counts).astype(np.int32)
        starts = np.cumsum(counts, dtype=np.int64) - counts
        block_tokens = block_tokens or _block_size(inputs, counts, path)
        tree, leaves = grow(np.asarray(file.hash_ids), starts, np.minimum(counts, -(-inputs // block_tokens)))
    elif block_tokens:
        raise InputError(f"--block-tokens has no effect: {path} has no hash_ids.")
    else:
        shared = np.asarray(file.shared) if file.shared else np.zeros_like(inputs)
        block_tokens = 16 * (1 + int(shared.max()) // (16 * _MAX_CHAIN_BLOCKS))
        tree, leaves = chain_of(shared // block_tokens, order)
    usable = (inputs > 0) & ((outputs > 0) | (not file.outputs))
    empty, unsorted = int((~usable).sum()), int((np.diff(times) < 0).sum()) * (file.format != "infermeter")
    if empty == len(times):
        raise InputError(f"{path} has nothing to send: every row has a length of 0.")
    if empty:
        message = f"{empty:,} of {len(times):,} rows of {path.name} have a length of 0, as failed requests do"
        warnings.append(Note("rows_empty", f"{message}, and are left out."))
    if unsorted:
        message = (
            f"{unsorted:,} rows of {path.name} are earlier than the row before them. It is replayed sorted by time."
        )
        warnings.append(Note("trace_unsorted", message))
    facts = {
        "format": file.format,
        "columns": file.columns,
        "time_unit": "date" if file.dated else unit,
        "block_tokens": block_tokens if file.hash_ids else None,
        "rows": len(times),
        "rows_empty": empty,
        "rows_unsorted": unsorted,
    }
    return Recording(
        times_s=times,
        inputs=inputs,
        outputs=outputs,
        leaves=leaves,
        tree=tree,
        block_tokens=block_tokens,
        facts=facts,
        warnings=warnings,
    ).keeping(order[usable[order]])


def _time_unit(file: TraceFile, asked: str | None, warnings: list[Note]) -> str:
    if asked and (file.dated or file.format == "infermeter"):
        raise InputError(f"--time-unit has no effect: {file.path} states its times in full. --speed changes the pace.")
    if file.dated or asked:
        return asked or "s"
    earliest = float(np.asarray(file.times).min())
    as_unix_time = [unit for unit, size in TIME_UNITS.items() if _UNIX_TIMES_S[0] < earliest * size < _UNIX_TIMES_S[1]]
    if file.time_unit and (not as_unix_time or file.format == "infermeter"):
        times = np.asarray(file.times)
        # Mooncake's own times are whole milliseconds; other people's files with its columns may be in seconds.
        if file.format == "mooncake" and file.columns["time"].isalpha() and (times % 1).any():
            message = f"{file.path.name} has Mooncake's columns, so its times are read as milliseconds."
            warnings.append(Note("time_unit_assumed", f"{message} If they are seconds, give --time-unit s."))
        return file.time_unit
    if not as_unix_time:
        message = f"{file.path.name} does not say the unit of its times, so they are read as seconds (see --time-unit)."
        warnings.append(Note("time_unit_assumed", message))
    return as_unix_time[0] if as_unix_time else "s"


def _block_size(inputs: Integers, counts: Integers, path: Path) -> int:
    """The size at which most rows have one id per block, with or without a last partial one."""
    inputs, counts = inputs[counts > 0][:100_000], counts[counts > 0][:100_000]
    fits = {size: np.mean((counts == -(-inputs // size)) | (counts == inputs // size)) for size in _BLOCK_SIZES}
    best = max(fits, key=lambda size: fits[size])
    if fits[best] < 0.5:
        raise InputError(
            f"{path}: its lengths do not show how many tokens one of its hash_ids stands for. "
            "Give --block-tokens (512 for Mooncake's traces)."
        )
    return best


class Trace:
    def __init__(self, setting: Setting, recording: Recording) -> None:
        self._setting, self._block = setting, recording.block_tokens
        self.offsets_s = array("d", (recording.times_s - recording.times_s[0]).tobytes())
        self._inputs, self._outputs, self._leaves, self._parents, self._first_rows = (
            array("i", column.astype(np.intc).tobytes())
            for column in (
                *(recording.inputs, recording.outputs, recording.leaves),
                *(recording.tree.parents, recording.tree.first_rows(recording.leaves)),
            )
        )
        self._asked = parse_lengths(setting.spec.output_lengths, "--output-tokens")
        self._draws = Draws(setting.seed, "output")
        self._first_own, self._first_block = derive(setting.seed, "prompt"), derive(setting.seed, "prefix")

    def requests_before(self, conversation: int) -> int:
        return conversation

    def request(self, conversation: int, replies: Sequence[str] = ()) -> Request:
        setting, row = self._setting, conversation % len(self._inputs)
        path, node = [], self._leaves[row] if conversation >= 0 else ROOT
        while node != ROOT:
            path.append(node)
            node = self._parents[node]
        # The template comes out of the prompt's end, so that the shared blocks keep their length.
        left = room = setting.room(self._inputs[row])
        pieces: list[Piece] = []
        shared = 0
        for node in reversed(path):
            if size := min(self._block, left):
                pieces.append((self._first_block + node, size))
                shared += size * (self._first_rows[node] < row)
                left -= size
        if left:
            pieces.append((self._first_own + conversation, left))
        recorded = 0 if setting.spec.output_tokens else self._outputs[row]
        return Request(
            prompt=setting.text(pieces),
            input_tokens=setting.overhead + room,
            input_exact=setting.exact,
            output_tokens=recorded or self._draws.length(self._asked, conversation),
            shared_tokens=shared,
            blocks=() if setting.writer else [(hash(piece), piece[1]) for piece in pieces],
        )
