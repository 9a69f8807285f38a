"""The tables of a result, whatever its kind."""

from collections.abc import Iterator

from infermeter._model.result import Result
from infermeter._report.observation import observation_tables
from infermeter._report.point_tables import point_tables
from infermeter._report.sweep_tables import sweep_tables
from infermeter._report.table import Table, facts, showable
from infermeter._report.wording import number


def tables(result: Result) -> list[Table]:
    return showable(_all(result))


def _all(result: Result) -> Iterator[Table]:
    if result.kind == "observed":
        yield from observation_tables(result)
    elif len(result.points) == 1:
        yield from point_tables(result.points[0])
    elif result.points:
        yield from sweep_tables(result.points)
    cost = result.cost or {}
    labels = {"input_tokens": "Input tokens", "output_tokens": "Output tokens", "amount": "At the prices given"}
    yield facts("Spent", ((label, number(cost.get(key))) for key, label in labels.items()))
