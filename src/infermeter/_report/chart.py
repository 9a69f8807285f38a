"""What a chart shows, apart from how it is drawn."""

from typing import Literal, NamedTuple

from msgspec import Struct

Interval = tuple[float, float]
RED, GREY = -1, -8  # of failures, and of what is in the background; a series takes a colour from 0 up


class Dot(NamedTuple):
    x: float
    y: float
    tip: str = ""
    label: str = ""  # written beside it where there is room
    x_range: Interval | None = None  # a whisker; the extent of a bar or a span
    y_range: Interval | None = None  # a whisker; the extent of a band
    hollow: bool = False
    ring: bool = False  # singled out
    apart: bool = False  # the line passes it by


class Line(Struct, frozen=True):
    """`curve` joins marked dots, `band` adds their ranges as an area, and `trace` is a time series."""

    name: str
    style: Literal["curve", "band", "dots", "trace", "bars", "spans"]
    dots: list[Dot]
    colour: int = 0
    step: float | None = None  # a trace breaks where its dots lie further apart


class Guide(NamedTuple):
    axis: Literal["x", "y"]
    value: float
    label: str
    limit: bool = False  # an SLO's bound


class Axis(NamedTuple):
    label: str
    unit: str = ""
    may_log: bool = False  # if the values span far enough
    extent: Interval | None = None  # fixed, so that charts can share it
    from_zero: bool = True
    ticks: list[tuple[float, str]] | None = None


class Chart(Struct, frozen=True):
    title: str
    x: Axis
    y: Axis
    lines: list[Line]
    guides: list[Guide] = []
    note: str = ""
    strip: bool = False  # low and as wide as the page, to be stacked on one time axis
