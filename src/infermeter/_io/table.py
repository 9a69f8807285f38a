"""CSV and TSV as people and spreadsheets save them, read row by row."""

import csv
import math
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path

from infermeter._io.text import MAX_BYTES, open_text
from infermeter._model.errors import InputError

MAX_TITLE_LINES = 50
MAX_CELL_CHARACTERS = 64 << 20
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_SAMPLE_ROWS = 200  # that show how the file writes its numbers
_NUMBER_BY_MARK = {
    mark: re.compile(
        rf"[+-]?(([1-9]\d{{0,2}}([{group}' \u2019\u00a0\u202f]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?",
        re.ASCII,
    )
    for mark, group in (".,", ",.")
}

Row = tuple[int, list[str]]  # the line on which it starts, and its cells


def column_name(cell: str) -> str:
    """A header cell as it is compared: `Request tokens`, `request_tokens` and `RequestTokens` are the same."""
    return re.sub(r"[\s_-]+", "", cell).casefold()


class Table:
    """Iterate it once for the rows below the header. Each has at least the header's cells; empty rows are left out."""

    def __init__(self, path: Path, lines: Iterable[str], header_line: int, delimiter: str, ragged: bool) -> None:
        self.path, self.header_line, self._delimiter, self._ragged = path, header_line, delimiter, ragged
        self.header: list[str] = []
        self.short_line: int | None = None  # the latest row read that had fewer cells than the header
        self._rows = self._read(lines)
        self.header = [cell.strip() for cell in next(self._rows)[1]]
        while not self.header[-1]:
            self.header.pop()
        self._sample = list(islice(self._rows, _SAMPLE_ROWS))
        self._mark = _decimal_mark(cell.strip() for _, cells in self._sample for cell in cells if len(cell) < 40)
        # Programs write 1.234, so only semicolons or a decimal comma elsewhere put it in doubt.
        self._plain = self._mark == "." or (self._mark is None and delimiter != ";")

    def __iter__(self) -> Iterator[Row]:
        return chain(self._sample, self._rows)

    def column(self, *names: str) -> int | None:
        """The place of the first of these columns that the table has."""
        header = [column_name(cell) for cell in self.header]
        for name in names:
            if header.count(column_name(name)) > 1:
                raise InputError(f"{self.path}, line {self.header_line}: two columns are named {name!r}. Keep one.")
            if column_name(name) in header:
                return header.index(column_name(name))
        return None

    def number(self, row: Row, column: int, *, whole: bool = False) -> float:
        """A cell's finite number. `whole` says that it is a count, which settles 1,024 and refuses 1.5."""
        cell = row[1][column]
        try:
            value = float(cell) if self._plain or "." not in cell else math.nan
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            value = self._written_number(row, column, whole)
        if whole and not value.is_integer():
            raise self.error(row, column, "is not a whole number")
        return value

    def error(self, row: Row, column: int, problem: str) -> InputError:
        """An error that names the file, the line, the column and the value, and goes on with `problem`."""
        name = self.header[column] if column < len(self.header) else f"column {column + 1}"
        return InputError(f"{self.path}, line {row[0]}, {name}: {row[1][column].strip()[:60]!r} {problem}.")

    def _written_number(self, row: Row, column: int, whole: bool) -> float:
        readings = _readings(row[1][column].strip())
        if not readings:
            raise self.error(row, column, "is not a number")
        if self._mark in readings:
            return readings[self._mark]
        if self._mark is None and self._delimiter == ";" and "," in row[1][column] and not whole:
            return min(readings.values())  # decimal commas are why spreadsheets use semicolons
        values = sorted({value for value in readings.values() if value.is_integer() or not whole} or readings.values())
        if len(values) > 1:
            choice = " or ".join(f"{value:.15g}" for value in values)
            raise self.error(row, column, f"could mean {choice}. Save it without thousands separators, in a comma CSV")
        return values[0]

    def _read(self, lines: Iterable[str]) -> Iterator[Row]:
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True, strict=True)
        line = self.header_line
        try:
            for cells in reader:
                if (cells and cells[0].strip()) or any(cell.strip() for cell in cells):
                    yield line, cells if len(cells) == len(self.header) else self._fitted(line, cells)
                line = self.header_line + reader.line_num
        except csv.Error as error:
            raise InputError(
                f"{self.path}, line {line}: a quoted cell does not end properly ({error}). The file was cut off, or "
                'a " inside a cell is not doubled.'
            ) from None

    def _fitted(self, line: int, cells: list[str]) -> list[str]:
        width = len(self.header)
        if width and not self._ragged and any(cell.strip() for cell in cells[width:]):
            raise InputError(
                f"{self.path}, line {line} has {len(cells)} cells, but the header has {width}. "
                f"Put quotes around a cell that holds a {self._delimiter!r}."
            )
        if len(cells) < width:
            self.short_line = line
        return cells + [""] * (width - len(cells))


@contextmanager
def open_table(
    path: Path, expected: Collection[str], limit: int = MAX_BYTES, *, ragged: bool = False
) -> Iterator[Table]:
    """Its header is the early line with the most `expected` names. Only if `ragged` may a row be wider than that."""
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    with open_text(path, limit) as file:
        head = list(islice(file, MAX_TITLE_LINES))
        if not (found := find_header(head, expected)):
            first = next((line.strip() for line in head if line.strip()), None)
            if first is None:
                raise InputError(f"{path} is empty.")
            raise InputError(f"{path} has no header with a column of: {', '.join(expected)}. It starts {first[:80]!r}.")
        index, delimiter = found
        yield Table(path, chain(head[index:], file), index + 1, delimiter, ragged)


def find_header(lines: list[str], expected: Collection[str]) -> tuple[int, str] | None:
    """Which line is the header, and its delimiter. A `sep=` line is passed over like any title."""
    wanted, best, found, alone = set(map(column_name, expected)), 0, None, False
    above: dict[str, tuple[int, int]] = {}  # by delimiter: the last line that was not empty, and its filled cells
    for index, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[:65536]], delimiter=delimiter, skipinitialspace=True), [])
            names = len(wanted.intersection(map(column_name, cells)))
            filled = sum(bool(cell.strip()) for cell in cells)
            last, last_filled = above.get(delimiter, (-1, 0))
            is_data = names == 1 and last_filled == filled > 2  # a cell "text" under a header of unknown names
            under_title = alone and found and found[0] == last and names == 1 < filled  # such as "Prompts"
            if filled:
                above[delimiter] = index, filled
            if (names > best and not is_data) or under_title:
                # Spreadsheets that save with semicolons leave the commas in a lone column unquoted.
                best, found = names, (index, delimiter if len(cells) > 1 else _NO_DELIMITER)
                alone = filled == 1
    return found


def _readings(cell: str) -> dict[str, float]:
    """What the cell means with a decimal point, and with a decimal comma, where it means anything."""
    readings = {
        mark: float(re.sub(rf"[^\deE+\-{mark}]", "", cell).replace(",", "."))
        for mark, pattern in _NUMBER_BY_MARK.items()
        if pattern.fullmatch(cell)
    }
    return {mark: value for mark, value in readings.items() if math.isfinite(value)}


def _decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that the cells which can be read in only one way agree on; empty if they disagree."""
    marks = {mark for readings in map(_readings, cells) if len(readings) == 1 for mark in readings}
    return "" if len(marks) > 1 else next(iter(marks), None)
