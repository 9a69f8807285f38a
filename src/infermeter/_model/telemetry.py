"""Where to read the server's own figures, and what they said during one measurement."""

from typing import Any, TypedDict

from msgspec import Struct

from infermeter._model.note import Note


class TelemetryFlags(TypedDict, total=False):
    metrics_url: list[str]
    """[ROLE=]URL of a /metrics page."""


class TelemetrySpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    metrics_urls: tuple[str, ...] = ()


class ServerFacts(Struct, frozen=True, kw_only=True):
    figures: dict[str, Any] = {}  # becomes the point's `server`
    series: dict[str, list[tuple[float, float]]] = {}  # (seconds since the start of the measurement, value)
    warnings: list[Note] = []


def parse_telemetry(flags: TelemetryFlags) -> TelemetrySpec:
    raise NotImplementedError
