"""Numbers as spreadsheets write them: with a decimal point or comma, and perhaps thousands separators."""

import math
import re
from collections.abc import Iterable


def _pattern(mark: str, separator: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}([{separator}' \u2019\u00a0\u202f]\d{{3}})+"
    return re.compile(rf"[+-]?(({grouped}|\d+)([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?", re.ASCII)


_BY_MARK = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def readings(cell: str) -> dict[str, float]:
    """What the cell means with a decimal point, and with a decimal comma, where it means anything."""
    found = {
        mark: float(re.sub(rf"[^\deE+\-{mark}]", "", cell).replace(",", "."))
        for mark, pattern in _BY_MARK.items()
        if pattern.fullmatch(cell)
    }
    return {mark: value for mark, value in found.items() if math.isfinite(value)}


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """Those of the cells that can be read in only one way."""
    return {mark for found in map(readings, cells) if len(found) == 1 for mark in found}
