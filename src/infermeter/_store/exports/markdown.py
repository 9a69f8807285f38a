"""Markdown for a pull request or a wiki: the answer, the warnings, then the figures."""

from collections.abc import Iterable, Mapping
from typing import Any

from infermeter._model.escaping import markdown_text, printable
from infermeter._model.figures import FIGURES
from infermeter._model.observation import OBSERVED_TOTALS
from infermeter._model.result import Point, Result
from infermeter._store.exports.wording import amount, point_names, rule_outcome
from infermeter._store.imports.run import find

_TOTALS = ("requests", "request_rps", "output_tps", "inputs_per_s", "audio_throughput", "prefix_hit_rate")
_LATENCIES = ("ttft_ms", "tpot_ms", "e2e_ms", "audio_ttfp_ms", "audio_rtf")
_VERDICTS = {True: "met", False: "missed", None: "not judged"}


def render(result: Result) -> str:
    names = point_names(result.points)
    title = ": ".join(filter(None, [f"infermeter {result.job}", result.target.get("model")]))
    blocks = [f"## {markdown_text(title)} ({result.kind}{'' if result.complete else ', partial'})"]
    blocks += [markdown_text(note.message) for note in result.findings]
    warnings = [note.message for note in result.warnings]
    by_code: dict[str, list[tuple[str, str]]] = {}
    for name, point in zip(names, result.points, strict=True):
        for note in point.warnings:
            by_code.setdefault(note.code, []).append((name, note.message))
    for (name, message), *others in by_code.values():
        also = f" Also at {'; '.join(other for other, _ in others)}." if others else ""
        warnings.append(f"{name}: {message}{also}")
    blocks.append("\n".join(f"- **Warning:** {markdown_text(message)}" for message in warnings))
    rows = [_point_cells(name, point) for name, point in zip(names, result.points, strict=True)]
    rows += [{"Pool": pool.name} | _figure_cells(pool.metrics) for pool in result.pools]
    replicas = [{"Replica": one.name, "Pool": one.pool} | _figure_cells(one.metrics) for one in result.replicas]
    rules = [
        {"Load": name, "Rule": rule.rule, "Verdict": _VERDICTS[None if point.valid is False else rule.met]}
        | {"Seen": rule_outcome(rule)}
        for name, point in zip(names, result.points, strict=True)
        for rule in (point.slo.rules if point.slo else ())
    ]
    intervals = any(spread.high is not None for point in result.points for spread in point.spread.values())
    blocks += [_table(rows), "In parentheses: 95% intervals." if intervals else "", _table(replicas), _table(rules)]
    if result.command:
        blocks.append(f"To repeat it:\n\n    {printable(result.command)}")
    return "\n\n".join(filter(None, blocks)) + "\n"


def _point_cells(name: str, point: Point) -> dict[str, Any]:
    flaws = [
        *["invalid"] * (point.valid is False),
        *["partial"] * (not point.complete),
        *["Pareto"] * bool(point.pareto),
    ]
    counts = {"OK": point.requests.ok, "Failed": point.requests.failed}
    verdict = _VERDICTS[point.slo.met] if point.slo and point.slo.rules else None
    cells = _figure_cells(point.metrics, {key: (spread.low, spread.high) for key, spread in point.spread.items()})
    return {"Load": name, **counts, **cells, "SLO": verdict, "Note": ", ".join(flaws) or None}


def _figure_cells(metrics: Mapping[str, Any], intervals: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The median and the tail of each latency, or whatever an imported result has in their place."""
    keys = list(_TOTALS)
    for name in _LATENCIES:
        held = metrics.get(name) or {}
        keys += [f"{name}.{first if first in held else second}" for first, second in (("p50", "mean"), ("p95", "p99"))]
    cells = {}
    for key in keys:
        name, _, statistic = key.partition(".")
        label, unit = (FIGURES.get(name) or OBSERVED_TOTALS[name])[:2]
        share = unit if unit == "share" else ""
        if (value := find(metrics, key.replace(".", "/"))) is not None:
            low, high = (intervals or {}).get(key, (None, None))
            heading = " ".join(filter(None, [label, statistic, f"({unit})" if unit != share else ""]))
            cells[heading] = amount(value, share) + ("" if high is None else f" ({amount(low)} to {amount(high)})")
    return cells


def _table(rows: list[dict[str, Any]]) -> str:
    headings = list(dict.fromkeys(heading for row in rows for heading, cell in row.items() if cell is not None))
    if not headings:
        return ""

    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    body = [
        line("–" if row.get(heading) is None else markdown_text(str(row[heading])) for heading in headings)
        for row in rows
    ]
    return "\n".join([line(headings), line("---" for _ in headings), *body])
