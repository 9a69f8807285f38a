"""The result folder. Records are appended as requests end, so the summary can be rebuilt after any crash."""

import contextlib
import itertools
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import structs

from infermeter._io.text import read_json
from infermeter._model.errors import InputError
from infermeter._model.note import Note
from infermeter._model.record import Record
from infermeter._model.result import SCHEMA_VERSION, Point, Result
from infermeter._model.spec import Measurement

T = TypeVar("T")
RESULT, RECORDS, MEASUREMENTS, OUTLINE = "result.json", "records.jsonl", "measurements", "measurements/outline.json"
_RESERVE, _RESERVE_BYTES = ".reserve", 4 << 20


class ResultFolder:
    def __init__(self, path: Path, *, made: bool = False, vacant: bool = False) -> None:
        self.path = path
        self._made, self._vacant = made, made or vacant
        self._encoder = msgspec.json.Encoder()

    @classmethod
    def create(cls, out: Path | None, job: str) -> "ResultFolder":
        """Refuses a folder that holds a result. Without `out`, a new one under results/."""
        stem = f"results/{time.strftime('%Y%m%d-%H%M%S')}-{job}"
        numbered = (Path(stem if number == 1 else f"{stem}-{number}") for number in itertools.count(1))
        for path in [Path(out)] if out else numbered:
            if out and any(os.path.exists(path / name) for name in (RESULT, RECORDS, OUTLINE)):
                raise _taken(path)
            try:
                path.mkdir(parents=True)
                return cls(path, made=True)
            except FileExistsError:
                if out and os.path.isdir(path) and os.access(path, os.W_OK):
                    return cls(path, vacant=True)
                if out or not os.path.isdir(path):
                    raise InputError(f"{path} is not a folder that can be written. Choose another --out.") from None
            except OSError as error:
                raise InputError(f"Cannot make the folder {path}: {error.strerror}. Choose another --out.") from None
        raise AssertionError

    def begin(self) -> None:
        """Before the first load. Also holds back disk space for the summary."""
        try:
            (self.path / RECORDS).touch(exist_ok=not self._vacant)
        except FileExistsError:  # another job with the same --out got here first
            raise _taken(self.path) from None
        (self.path / MEASUREMENTS).mkdir(exist_ok=True)
        with (self.path / RECORDS).open("ab") as records:
            if records.tell() and not _ends_with_newline(self.path / RECORDS):
                records.write(b"\n")
        with contextlib.suppress(OSError):
            (self.path / _RESERVE).write_bytes(bytes(min(_RESERVE_BYTES, shutil.disk_usage(self.path).free // 3)))

    def append(self, records: list[Record]) -> None:
        """All or nothing, so that a full disk leaves no half line."""
        with (self.path / RECORDS).open("ab", buffering=0) as file:
            size, rest = file.tell(), memoryview(self._encoder.encode_lines(records))
            try:
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError:
                file.truncate(size)
                raise

    def save_outline(self, result: Result) -> None:
        self._write(OUTLINE, structs.replace(result, points=[]).to_dict())

    def save_measurement(self, measurement: Measurement) -> None:
        self._write(f"{MEASUREMENTS}/{measurement.number}.json", measurement)

    def save(self, result: Result) -> None:
        self.release_reserve()
        self._write(RESULT, result.to_dict())
        if result.complete and (self.path / OUTLINE).exists():
            self.save_outline(result)

    def release_reserve(self) -> None:
        (self.path / _RESERVE).unlink(missing_ok=True)

    def discard_if_empty(self) -> None:
        if self._made:
            with contextlib.suppress(OSError):
                self.path.rmdir()

    def _write(self, name: str, document: object) -> None:
        draft = self.path / f"{name}.{os.getpid()}.part"
        try:
            draft.write_bytes(to_json(document))
            draft.replace(self.path / name)
        finally:
            draft.unlink(missing_ok=True)


def _taken(path: Path) -> InputError:
    return InputError(f"{path} already holds a result, which is never overwritten. Choose another --out.")


def to_json(document: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(document), indent=1) + b"\n"


def load_result(path: Path) -> Result:
    """From a result folder or a result.json. A summary that a crash left missing or behind is rebuilt and saved."""
    path = Path(path)
    folder = path.parent if path.name == RESULT else path
    if not os.path.isfile(folder / OUTLINE):
        if os.path.isdir(path) and not os.path.exists(path / RESULT):
            raise InputError(f"{path} holds no result. Give the folder that a run wrote, or its {RESULT}.")
        return _decode_result(path / RESULT if os.path.isdir(path) else path)
    try:
        result = _decode_result(folder / RESULT)
        if result.complete or not _is_behind(result, folder):
            return result
    except _NewerFormatError:
        raise
    except InputError:
        pass
    result = _rebuild(folder)
    with contextlib.suppress(OSError):
        ResultFolder(folder).save(result)
    return result


def read_outline(folder: Path) -> Result | None:
    """What was known when the folder's job began; None if none began there."""
    return _decode_result(folder / OUTLINE) if os.path.isfile(folder / OUTLINE) else None


def read_records(path: Path) -> Iterator[Record]:
    """Those of a result folder, warm-up included; none if it has none. A line that a crash cut short is skipped."""
    path = Path(path)
    file = path if path.suffix == ".jsonl" else (path if path.is_dir() else path.parent) / RECORDS
    decode = msgspec.json.Decoder(Record).decode
    with contextlib.suppress(FileNotFoundError), file.open("rb") as lines:
        for line in lines:
            with contextlib.suppress(ValueError):
                yield decode(line)


def read_measurements(folder: Path) -> list[Measurement]:
    files = [file for file in (folder / MEASUREMENTS).glob("*.json") if file.stem.isdigit()]
    return [_convert(read_json(file), Measurement, file) for file in sorted(files, key=lambda file: int(file.stem))]


def read_measured(folder: Path) -> list[tuple[Measurement, Point]]:
    """Every measurement with its point, computed anew from the records."""
    from infermeter._metrics.point import summarize  # NumPy is slow to import, and showing a result needs none
    from infermeter._metrics.tally import Tally

    measurements = {measurement.number: measurement for measurement in read_measurements(folder)}
    points = {}
    for number, records in itertools.groupby(read_records(folder), lambda record: record.measurement):
        if number in measurements:
            tally = Tally(measurements[number].spec)
            for record in records:
                tally.add(record)
            points[number] = summarize(tally, measurements[number])
    return [
        (measurement, points.get(number) or summarize(Tally(measurement.spec), measurement))
        for number, measurement in measurements.items()
    ]


class _NewerFormatError(InputError):
    pass


def _decode_result(file: Path) -> Result:
    document = read_json(file)
    version = document.get("schema_version") if isinstance(document, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{file} is not an infermeter result. For another tool's file, use `infermeter import`.")
    if version > SCHEMA_VERSION:
        raise _NewerFormatError(
            f"{file} has format version {version}; this infermeter reads up to {SCHEMA_VERSION}. Upgrade infermeter."
        )
    return _convert({"job": "run"} | document, Result, file)


def _convert(document: Any, shape: type[T], file: Path) -> T:
    try:
        return msgspec.convert(document, shape)
    except msgspec.ValidationError as error:
        raise InputError(f"{file} is damaged: {error}.") from None


def _rebuild(folder: Path) -> Result:
    from infermeter._metrics.pareto import mark_fronts
    from infermeter._metrics.repeats import gather

    outline, measured = _decode_result(folder / OUTLINE), read_measured(folder)
    latest = {msgspec.json.encode(measurement.spec): point for measurement, point in measured}  # after a --resume
    points = gather(list(latest.values()))
    note = Note("rebuilt", "The summary was rebuilt from the records. Requests in flight at a crash count as unsent.")
    simulated = any("simulated" in record.flags for record in itertools.islice(read_records(folder), 1000))
    return structs.replace(
        outline,
        kind="simulated" if simulated else outline.kind,
        points=mark_fronts(points, outline.study) if outline.study else points,
        warnings=list(dict.fromkeys([*outline.warnings, note])),
    )


def _is_behind(result: Result, folder: Path) -> bool:
    """Copying a folder shuffles its files' times, so they count only where records can have followed the summary."""
    resumed = _decode_result(folder / OUTLINE).created != result.created
    if not (resumed or any(note.code == "rebuilt" for note in result.warnings)) or not (folder / RECORDS).exists():
        return False
    return (folder / RECORDS).stat().st_mtime_ns > (folder / RESULT).stat().st_mtime_ns


def _ends_with_newline(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() == b"\n"
