"""From the points of single measurements to those of a result."""

from msgspec import structs

from infermeter._model.result import Point


def gather(measured: list[Point]) -> list[Point]:
    """The parts of a mix follow their total."""
    return [part for point in measured for part in (structs.replace(point, cohorts=[]), *point.cohorts)]
