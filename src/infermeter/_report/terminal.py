"""A result in the terminal."""

import sys

from infermeter._model.result import Result
from infermeter._report import names
from infermeter._report.console import STYLES, Screen
from infermeter._report.names import Names
from infermeter._report.summary import answers, caveats, subject, verdicts
from infermeter._report.tables import tables

_PLOTS = {"output_tps": "Output tokens per second", "request_rps": "Requests per second"}


def show(result: Result, title: str = "") -> None:
    """Print the answer, the verdicts and then the evidence to stdout."""
    screen = Screen(sys.stdout)
    if title:
        screen.line()
        screen.line(screen.text(f"== {title} ==", "bold cyan"))
    for place, answer in enumerate(answers(result)):
        screen.line(screen.text(answer, "" if place else "bold"))
    screen.line()
    if about := subject(result):
        screen.line(screen.text(about, "dim"))
    screen.line(screen.text(" ").join(screen.text(f"{text}.", STYLES[tone]) for text, tone in verdicts(result)))
    for table in tables(result):
        if table.brief:
            screen.table(table)
    _show_plots(screen, result)


def show_warnings(result: Result) -> None:
    """Print the warnings of the result and of its points to stderr."""
    screen = Screen(sys.stderr)
    for code, message, places in caveats(result):
        screen.line()
        screen.line(screen.text(f"Warning: {code}", "yellow"), screen.text(f" {places}", "dim"))
        screen.line(screen.text(message), indent=2)


def _show_plots(screen: Screen, result: Result) -> None:
    """Of the point that had the most requests in flight."""
    if result.kind == "predicted" or result.study or not (point := names.busiest(result.points)):
        return
    series = charts.series if (charts := names.charts(point)) else {}
    rate = "output_tps" if "output_tps" in series else "request_rps"
    if min(len(series.get(key, [])) for key in (rate, "in_flight")) < 2:
        return
    place = f", at {Names(result.points).full(point)}" if len(result.points) > 1 else ""
    screen.line()
    screen.plot(_PLOTS[rate] + place, series[rate], axis=False)
    screen.plot("Requests in flight", series["in_flight"], axis=True)
