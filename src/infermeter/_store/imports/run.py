"""What every importer builds, and the few steps that they share."""

import math
from collections.abc import Mapping
from typing import Any, get_args

from msgspec import Struct, structs

from infermeter._model.errors import InputError, unknown
from infermeter._model.figures import DISTRIBUTIONS, STATISTICS
from infermeter._model.load import Load, Shape
from infermeter._model.note import Note
from infermeter._model.result import Counts, Kind, Point
from infermeter._model.study import Study

MAX_RUNS = 10_000
Distribution = dict[str, Any]
_STATISTIC_NAMES = {"avg": "mean", "median": "p50", "stddev": "std", "std_dev": "std", "count": "n", "p999": "p99.9"}
_STATISTIC_NAMES |= {"p001": "p0.1", "p01": "p1", "p05": "p5"}
_KINDS = {"simulation": "simulated", "measurement": "measured"} | {kind: kind for kind in get_args(Kind)}
_MAY_BE_ZERO = ("wait_ms", "send_lag_ms", "audio_underrun_s", "cached_share")
_NEED_A_STREAM = ("ttft_ms", "answer_ttft_ms", "tpot_ms", "itl_ms", "decode_tps")
_LARGEST = 1e15


class Run(Struct, frozen=True, kw_only=True):
    """One point, with what its file says about where it came from."""

    point: Point
    kind: Kind = "measured"
    settings: dict[str, Any] = {}  # such as the model: runs that differ in one are different systems
    labels: dict[str, Any] = {}  # free text, which tells runs apart only where nothing else does
    declared: dict[str, Any] = {}  # about the whole file, for its provenance: tool version, date, ...
    notes: list[Note] = []
    study: Study | None = None


def find(document: Any, *paths: str) -> Any:
    """The first value that is not null, at paths such as `config/phases/0/rate`."""
    for path in paths:
        value = document
        for key in path.split("/"):
            if isinstance(value, list) and key.isdigit():
                value = value[int(key)] if int(key) < len(value) else None
            else:
                value = value.get(key) if isinstance(value, Mapping) else None
        if value is not None:
            return value
    return None


def number(document: Any, *paths: str, scale: float = 1) -> float | None:
    """A figure; None where it is absent, NaN or infinite."""
    return as_number(find(document, *paths), paths[0], scale)


def as_number(value: Any, name: str, scale: float = 1) -> float | None:
    if value is None or value == "":
        return None
    try:
        figure = float(value)
    except (TypeError, ValueError, OverflowError):
        figure = -1
    if isinstance(value, bool) or figure < 0 or _LARGEST < figure < math.inf:
        raise InputError(f"{name} is {str(value)[:60]!r}, where a number of 0 or more belongs.")
    return figure * scale if math.isfinite(figure) else None


def count(document: Any, *paths: str) -> int | None:
    value = number(document, *paths)
    return None if value is None else round(value)


def distribution(statistics: Any, name: str, scale: float = 1) -> Distribution:
    """Any tool's spelling of mean, median, p99 and the rest, in ours. Other keys are left out."""
    found: Distribution = {}
    for key, value in statistics.items() if isinstance(statistics, Mapping) else ():
        statistic = _STATISTIC_NAMES.get(key) or str(key)
        if statistic == "n":
            found["n"] = count(statistics, key)
        elif statistic in STATISTICS or (statistic[:1] == "p" and statistic[1:].replace(".", "", 1).isdigit()):
            found[statistic] = as_number(value, f"{name} {key}", scale)
    return {statistic: value for statistic, value in found.items() if value is not None}


def summary(values: list[float]) -> Distribution:
    from infermeter._metrics.samples import Samples  # NumPy is slow to import, and few files hold single requests

    samples = Samples(len(values))
    for value in values:
        samples.add(value)
    return samples.summary() or {}


def load(shape: Shape, level: float | None, **details: Any) -> Load:
    return Load(shape=shape, level=whole(level) if level else None, **details)


def whole(value: float) -> int | float:
    return int(value) if float(value).is_integer() else value


def counts(ok: int | None, failed: int | None, cancelled: int | None = None) -> Counts:
    sent = None if ok is None or failed is None else ok + failed + (cancelled or 0)
    return Counts(planned=sent, sent=sent, ok=ok, failed=failed, cancelled=cancelled)


def lengths(input_tokens: float | None, output_tokens: float | None) -> dict[str, Any]:
    """A point's `workload`, from the lengths that were asked for."""
    asked = {"input_tokens": input_tokens, "output_tokens": output_tokens}
    return {name: whole(value) for name, value in asked.items() if value}


def kind_of(text: Any) -> Kind:
    name = str(text or "measured").strip().lower()
    if name not in _KINDS:
        raise unknown("kind", name, ["measured", "simulated", "predicted"])
    kind: Kind = _KINDS[name]  # type: ignore[assignment]
    if kind == "observed":
        raise InputError("Observed figures are not points of a sweep. Use the observation's own folder.")
    return kind


def other_figures(**figures: Any) -> dict[str, Any]:
    """A point's `client`, keeping under the tool's own names the figures that match none of our definitions."""
    kept = {name: value for name, value in figures.items() if value}
    return {"other_figures": kept} if kept else {}


def settled(point: Point) -> Point:
    """Without the zeros that tools write for what they never measured, and with what follows from the rest."""
    metrics = {name: _measured(name, value) for name, value in point.metrics.items()}
    first, last = (find(metrics, f"{name}/mean") for name in ("ttft_ms", "e2e_ms"))
    if first and first == last and (find(metrics, "output_tokens/mean") or 2) > 1:
        metrics |= dict.fromkeys(metrics.keys() & _NEED_A_STREAM)  # the whole reply came at once
    ok, seconds = point.requests.ok, metrics.get("duration_s")
    for side in ("input", "output"):
        if ok and (total := metrics.get(f"total_{side}_tokens")):
            metrics[f"{side}_tokens"] = {"mean": total / ok} | (metrics.get(f"{side}_tokens") or {})
    if ok and seconds and not metrics.get("request_rps"):
        metrics["request_rps"] = ok / seconds
    tokens = [metrics.get("total_input_tokens"), metrics.get("total_output_tokens")]
    if seconds and all(tokens) and not metrics.get("total_tps"):
        metrics["total_tps"] = sum(filter(None, tokens)) / seconds
    if (tpot := find(metrics, "tpot_ms/p50")) and not metrics.get("decode_tps"):
        metrics["decode_tps"] = {"p50": 1000 / tpot}  # of all statistics, only the median survives inversion
    metrics = {name: value for name, value in metrics.items() if value is not None}
    if not metrics and ok is None and point.complete:
        raise InputError("It holds no figures.")

    errors, failed = dict(point.errors), point.requests.failed or 0
    if failed > sum(errors.values()):
        errors["not_stated"] = failed - sum(errors.values())
    warnings = list(point.warnings)
    if failed and not warnings:
        message = f"{failed:,} of {failed + (ok or 0):,} requests failed, and the figures cover only the others."
        warnings.append(Note("failed_requests", f"{message} Do not read them as what the server sustains."))
    return structs.replace(point, metrics=metrics, errors=errors, warnings=warnings)


def _measured(name: str, value: Any) -> Any:
    if name not in DISTRIBUTIONS:
        return value if value or name in _MAY_BE_ZERO else None
    figures = [figure for statistic, figure in (value or {}).items() if statistic != "n"]
    return value if any(figures) or (figures and name in _MAY_BE_ZERO) else None
