"""`fit`: calibrate the simulator on results, and say how well it does on points that it has not seen."""

import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import structs

from infermeter._model.errors import InputError
from infermeter._model.figures import FIGURES
from infermeter._model.fitted import UNLIMITED, Anchor, Fitted, LeftOut
from infermeter._model.note import Note
from infermeter._model.result import Point
from infermeter._simulator.case import Case
from infermeter._simulator.fitting import Fitter, Solution, shown_limit
from infermeter._simulator.replica import Log
from infermeter._simulator.trust import LEAST_DECODE_DOUBT, LEAST_PREFILL_DOUBT, distance, doubt
from infermeter._store.model_file import check_model_path, save_model
from infermeter._studies.outline import new_result
from infermeter._studies.planning.fit_data import read_data

_MOST_LEFT_OUT = 12
_ENOUGH_LEVELS = 3
_LONGEST_TEMPLATE = 128
_POOR_ERROR = {"decode": 0.1, "prefill": 0.3}
_POOR_THROUGHPUT = 0.2
_LEAST_KV_USAGE = 0.05  # below this, a gauge's rounding and a missed peak say more than the gauge does


def fit(paths: Sequence[Path], out: Path, where: Sequence[str] = ()) -> Fitted:
    check_model_path(out)
    data, fitter = read_data(paths, where), Fitter()
    cases = data.cases
    solution = fitter.fit(cases)
    if not math.isfinite(solution.cost):
        raise InputError("No server explains these points. Check their units: lengths in tokens, latencies in ms.")
    logs = [fitter.exact(case, solution.profile, solution.spread).log for case in cases]
    anchors = [_anchor(case, log) for case, log in zip(cases, logs, strict=True)]
    misfits = [fitter.errors(case, solution) for case in cases]
    left_out = dict(_leave_one_out(fitter, cases, solution))
    distances = {place: distance(anchors[place], anchors[:place] + anchors[place + 1 :]) for place in left_out}
    decode, prefill = (
        doubt(
            least,
            [errors[key] for errors in misfits if (key := _worst(part, errors))],
            [(errors[key], distances[place]) for place, errors in left_out.items() if (key := _telling(part, errors))],
        )
        for part, least in (("decode", LEAST_DECODE_DOUBT), ("prefill", LEAST_PREFILL_DOUBT))
    )
    outline = new_result(data.kind, "fit")
    model = Fitted(
        kind=data.kind,
        tool_version=outline.tool_version,
        created=outline.created,
        profile=structs.replace(solution.profile, kv_tokens=_kv_tokens(cases, logs, solution)),
        limit=solution.limit,
        limit_inferred=solution.limit is not None and shown_limit(cases) is None,
        peak_running=max(int(log.running.max()) for log in logs),
        peak_kv_tokens=max(int(log.kv_tokens.max()) for log in logs),
        warmed=data.warmed,
        length_spread=solution.spread,
        input_known=data.input_known,
        template_tokens=_template_tokens(cases),
        anchors=anchors,
        decode_doubt=decode,
        prefill_doubt=prefill,
        leave_one_out=[LeftOut(point=_name(cases[place], cases), errors=errors) for place, errors in left_out.items()],
        provenance=data.provenance,
        points=[_brief(case.point) for case in cases],
    )
    warnings = [*data.warnings, *_poor_fit(cases, misfits), *_too_little(model, cases)]
    model = structs.replace(model, findings=list(_findings(model)), warnings=warnings)
    save_model(model, out)
    return model


def measure_command(concurrency: Sequence[int], input_tokens: float, output_tokens: float) -> str:
    levels = ",".join(map(str, concurrency))
    lengths = f"--input-tokens {round(input_tokens)} --output-tokens {round(output_tokens)}"
    return f"infermeter run URL --concurrency {levels} {lengths}"


def _leave_one_out(fitter: Fitter, cases: list[Case], whole: Solution) -> Iterator[tuple[int, dict[str, float]]]:
    for place in range(0, len(cases) if len(cases) > 1 else 0, math.ceil(len(cases) / _MOST_LEFT_OUT)):
        yield place, fitter.errors(cases[place], fitter.refit(cases[:place] + cases[place + 1 :], whole))


def _telling(part: str, errors: dict[str, float]) -> str | None:
    """The figure that tells most about the cost of decoding, or of prefill."""
    metrics = ("ttft",) if part == "prefill" else ("tpot", "decode", "e2e", "output", "request")
    return next((key for metric in metrics for key in errors if key.startswith(metric)), None)


def _worst(part: str, misfit: dict[str, float]) -> str | None:
    """That figure, unless the fit matches it only by missing the throughput widely."""
    key, throughput = _telling(part, misfit), abs(math.log1p(misfit.get("output_tps", 0)))
    if key and part == "decode" and throughput > max(_POOR_THROUGHPUT, abs(math.log1p(misfit[key]))):
        return "output_tps"
    return key


def _anchor(case: Case, log: Log) -> Anchor:
    return Anchor(
        shape=case.point.load.shape,
        running=log.mean_running,
        input_tokens=case.input_tokens,
        output_tokens=case.output_tokens,
        cached_share=case.cached_share,
    )


def _template_tokens(cases: list[Case]) -> int:
    """What every point found cached without asking for it."""
    unasked = [
        case.input_tokens * (case.cached_share - (case.point.figure("intended_cached_share") or 0)) for case in cases
    ]
    return round(min(unasked)) if 0 < min(unasked) <= _LONGEST_TEMPLATE else 0


def _kv_tokens(cases: list[Case], logs: list[Log], solution: Solution) -> int:
    """Where the KV cache never filled, its size follows from how full telemetry says that it was."""
    usages = [case.point.server.get("peak_kv_usage") or 0 for case in cases]
    if solution.limit == "kv_tokens" or not _LEAST_KV_USAGE <= max(usages) <= 1:
        return solution.profile.kv_tokens
    return int(max(log.kv_tokens.max() for log in logs) / max(usages))


def _name(case: Case, cases: list[Case]) -> str:
    alike = sum(other.point.load == case.point.load for other in cases) > 1
    return str(case.point.load) + alike * f", {case.input_tokens:,.0f} in, {case.output_tokens:,.0f} out"


def _brief(point: Point) -> Point:
    return Point(
        load=point.load, workload=point.workload, requests=point.requests, metrics=point.metrics, spread=point.spread
    )


def _findings(model: Fitted) -> Iterator[Note]:
    by_key: dict[str, list[float]] = {}
    for left_out in model.leave_one_out:
        for key, error in left_out.errors.items():
            by_key.setdefault(key, []).append(abs(error))
    firsts = {key.partition(".")[0]: errors for key, errors in reversed(by_key.items())}
    medians = ", ".join(f"{FIGURES[name].label} {statistics.median(errors):.1%}" for name, errors in firsts.items())
    count = f"Fitted on {len(model.points)} {model.kind} point{'s' * (len(model.points) > 1)}"
    yield Note("fit", f"{count}. Median leave-one-out error: {medians}." if medians else f"{count}, so untested.")
    source = "inferred from the latencies" if model.limit_inferred else "as its telemetry shows"
    if model.limit == "max_seqs":
        yield Note("limit", f"The server runs at most {model.profile.max_seqs} sequences at once, {source}.")
    elif model.limit == "kv_tokens":
        yield Note(
            "limit",
            f"The KV cache is full at about {model.profile.kv_tokens:,} tokens, or {model.peak_running} such "
            f"sequences, {source}.",
        )


def _poor_fit(cases: list[Case], misfits: list[dict[str, float]]) -> Iterator[Note]:
    misses = [
        (abs(math.log1p(errors[key])) / bound, errors[key], key, case)
        for case, errors in zip(cases, misfits, strict=True)
        for part, bound in _POOR_ERROR.items()
        if (key := _worst(part, errors))
    ]
    excess, error, key, case = max(misses, key=lambda miss: miss[0])
    if excess > 1:
        yield Note(
            "poor_fit",
            f"Even after the fit, {FIGURES[key.partition('.')[0]].label} at {_name(case, cases)} is "
            f"off by {error:+.0%}, so the intervals are wide. That run may have stalled or shared its machine, or the "
            "server schedules in another way. Measure that level again with --repeats 3.",
        )


def _too_little(model: Fitted, cases: list[Case]) -> Iterator[Note]:
    """Each gap in the data, with the measurement that fills it."""
    busiest = max(model.anchors, key=lambda anchor: anchor.running)
    lengths, top = (busiest.input_tokens, busiest.output_tokens), model.peak_running
    levels = {round(math.log2(max(1, anchor.running))) for anchor in model.anchors}
    if len(levels) < _ENOUGH_LEVELS and not (model.limit and top < 2**_ENOUGH_LEVELS and 0 in levels):
        wanted = [level for level in (1, 4, 16, 64) if round(math.log2(level)) not in levels]
        yield Note(
            "too_little_data",
            f"The data has {len(levels)} distinct batch size{'s' * (len(levels) > 1)}, and the curve of step time "
            f"needs {_ENOUGH_LEVELS}. Measure next: {measure_command(wanted[:3], *lengths)}",
        )
    elif model.limit is None:
        known = "" if model.profile.kv_tokens < UNLIMITED else " or the KV cache's"
        yield Note(
            "limit_not_reached",
            f"No point reached the sequence limit{known}, so anything past {top} at once may queue. "
            f"To find it, measure next: {measure_command([2 * top, 4 * top], *lengths)}",
        )
    if all(key.startswith("ttft") for case in cases for key in case.figures):
        yield Note(
            "no_tpot",
            "The points have only a TTFT, so the time per token and the throughput are a guess. "
            f"Measure next: {measure_command([1, max(2, top)], *lengths)}",
        )
    if not any(point.metrics.get("ttft_ms") for point in model.points):
        yield Note(
            "no_ttft",
            "No point has a TTFT, so the split between prefill and decoding is a guess. "
            f"Measure next, streamed: {measure_command([1, max(2, top)], *lengths)}",
        )
