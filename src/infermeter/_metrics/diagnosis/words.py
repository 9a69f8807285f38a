"""Figures as a finding words them."""

from infermeter._model.figures import FIGURES
from infermeter._model.phrases import brief
from infermeter._model.result import Point

_RATES = {
    "audio_throughput": "audio s/s",
    "output_tps": "output tokens/s",
    "inputs_per_s": "inputs/s",
    "request_rps": "requests/s",
}


def rate_key(points: list[Point]) -> str:
    return next((key for key in _RATES if any(point.figure(key) for point in points)), "request_rps")


def throughput(point: Point, key: str | None = None) -> str:
    key = key or rate_key([point])
    return f"{brief(point.figure(key) or 0)} {_RATES[key]}"


def label(key: str) -> str:
    """`ttft_ms.p95` as `TTFT p95`."""
    name, _, statistic = key.partition(".")
    return f"{'E2E' if name == 'e2e_ms' else FIGURES[name].label} {statistic}" if statistic else _RATES.get(name, name)
