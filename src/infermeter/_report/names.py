"""Tells the points of a result apart by what varies between them."""

from collections.abc import Mapping, Sequence
from typing import Any

from infermeter._model.figures import FIGURES
from infermeter._model.result import Charts, Point
from infermeter._report.table import Cell, Column, Mark
from infermeter._report.wording import DASH, figure, number, plain, settings

_SHORT = {
    "e2e_ms": "E2E",
    "audio_rtf": "RTF",
    "audio_ttfp_ms": "TTFP",
    "decode_tps": "Per user",
    "input_tokens": "Input",
    "output_tokens": "Output",
}
_LATENCIES = ("audio_ttfp_ms", "ttft_ms", "tpot_ms", "e2e_ms")
_THROUGHPUTS = ("audio_throughput", "output_tps", "inputs_per_s", "request_rps")
_FLAWS = {
    "!": "! Invalid: these figures describe the client, not the server.",
    "*": "* Partial: it ended early.",
}


class Names:
    def __init__(self, points: Sequence[Point], *, settings: bool = False) -> None:
        """With `settings`, the points are told apart by those first: one load for all gets no column."""
        self._points = points
        self._cohorts = len({point.cohort for point in points}) > 1
        self._config = _varying([point.config for point in points])
        workloads: dict[str, list[dict[str, object]]] = {}
        for point in points:  # a cohort's name already stands for what its points share
            workloads.setdefault(point.cohort, []).append(point.workload)
        self._workload = list(dict.fromkeys(key for found in workloads.values() for key in _varying(found)))
        self._loads = not settings or len({point.load for point in points}) > 1
        if settings and not self._config:
            self._config = list(dict.fromkeys(key for point in points for key in point.config))
        shapes = {point.load.shape for point in points}
        self.shape = shapes.pop() if len(shapes) == 1 else None

    def curve(self, point: Point) -> str:
        """What sets the point apart, its load level aside. Points that share it lie on one curve."""
        parts = [
            f"cohort {point.cohort}" if self._cohorts else "",
            settings({key: point.config[key] for key in self._config if key in point.config}),
            settings({key: point.workload[key] for key in self._workload if key in point.workload}),
            "" if self.shape else point.load.shape,
        ]
        return ", ".join(filter(None, parts))

    def curves(self) -> dict[str, list[Point]]:
        """The points of each curve, from the lowest load up."""
        found: dict[str, list[Point]] = {}
        for point in self._points:
            found.setdefault(self.curve(point), []).append(point)
        return {name: sorted(points, key=lambda point: point.load.level or 0) for name, points in found.items()}

    def full(self, point: Point) -> str:
        return ", ".join(filter(None, [self.curve(point), str(point.load) if self.shape else level(point)]))

    def columns(self) -> list[Column]:
        return [
            *([Column("Cohort", words=True)] if self._cohorts else []),
            *([Column("Settings", words=True)] if self._config else []),
            *(Column(_SHORT.get(key, key), "asked") for key in self._workload),
            *([Column("Level") if self.shape else Column("Load", words=True)] if self._loads else []),
        ] or [Column("Load", words=True)]

    def cells(self, point: Point) -> list[Cell]:
        texts = [
            *([point.cohort] if self._cohorts else []),
            *([settings({key: point.config[key] for key in self._config if key in point.config})] * bool(self._config)),
            *(plain(point.workload.get(key)) for key in self._workload),
            *([level(point) if self.shape else str(point.load)] if self._loads else []),
        ] or [str(point.load)]
        flaws = _flaws(point)
        return [*texts[:-1], Mark(f"{flaws} {texts[-1]}", "bad" if "!" in flaws else "warn") if flaws else texts[-1]]

    def shared(self) -> str:
        """What has no column, because all points have it in common."""
        common = [
            part
            for point in self._points[:1]
            for part in (
                "" if self._loads else str(point.load),
                settings({key: value for key, value in point.config.items() if key not in self._config}),
            )
            if part
        ]
        return f"All at {', '.join(common)}." if common else ""

    def footnote(self) -> str:
        used = "".join(_flaws(point) for point in self._points)
        return " ".join(text for sign, text in _FLAWS.items() if sign in used)


def level(point: Point) -> str:
    return DASH if point.load.level is None else f"{point.load.level:,.7g}"


def load(point: Point) -> str:
    """As it reads after "at"."""
    return "an unstated load" if point.load.level is None else str(point.load)


def label(key: str) -> str:
    """`ttft_ms.p95` as `TTFT p95`."""
    name, _, statistic = key.partition(".")
    return f"{FIGURES[name].label if name in FIGURES else name} {statistic}".strip()


def in_a_sentence(key: str) -> str:
    text = label(key)
    return text if text[:2].isupper() else text[:1].lower() + text[1:].replace(" to end", "-to-end")


def unit(key: str) -> str:
    name = key.partition(".")[0]
    return FIGURES[name].unit if name in FIGURES else ""


def with_unit(key: str) -> str:
    return label(key) if unit(key) in ("", "share") else f"{label(key)}, {unit(key)}"


def numbers(metrics: Mapping[str, Any], keys: Sequence[str]) -> list[str]:
    return [number(figure(metrics, key), unit(key)) for key in keys]


def column(key: str) -> Column:
    name, _, statistic = key.partition(".")
    detail = f"{statistic} {unit(key).replace('tokens/s', 'tok/s').replace('share', '')}"
    return Column(_SHORT.get(name, label(name)), detail.strip(), key=name)


def present(points: Sequence[Point], *keys: str) -> list[str]:
    """Those of the keys that some point has a figure for."""
    return [key for key in keys if any(figure(point.metrics, key) is not None for point in points)]


def typical(points: Sequence[Point], name: str) -> list[str]:
    """The median's key; the mean's for a source that has no median; else none."""
    return present(points, f"{name}.p50", f"{name}.mean")[:1]


def tail(points: Sequence[Point], name: str) -> list[str]:
    return present(points, f"{name}.p95", f"{name}.p99", f"{name}.p90")[:1]


def latencies(points: Sequence[Point]) -> list[str]:
    """The names of the latencies that matter for what was served."""
    return [name for name in _LATENCIES if typical(points, name) or tail(points, name)]


def throughput(points: Sequence[Point]) -> str:
    """The key of the rate that matters for what was served."""
    return [*present(points, *_THROUGHPUTS), "request_rps"][0]


def rate_unit(key: str) -> str:
    units = {"output_tps": "output tokens/s", "audio_throughput": "audio s/s", "inputs_per_s": "inputs/s"}
    return "requests/s" if key == "request_rps" else units.get(key, unit(key))


def charts(point: Point) -> Charts | None:
    """The point's drawing data, or that of its first repeat."""
    return next((part.charts for part in (point, *point.repeats) if part.charts), None)


def flawed(point: Point) -> bool:
    return point.valid is False or not point.complete or bool(point.slo and point.slo.met is False)


def _flaws(point: Point) -> str:
    return "!" * (point.valid is False) + "*" * (not point.complete)


def _varying(mappings: Sequence[dict[str, object]]) -> list[str]:
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    return [key for key in keys if len({plain(mapping.get(key)) for mapping in mappings}) > 1]
