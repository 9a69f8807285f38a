"""What a study's points say: the front of each cohort, its ties, and the setting to run."""

from collections.abc import Callable, Iterator
from typing import Any

from msgspec import structs

from infermeter._metrics.pareto import objectives, within_noise
from infermeter._model.figures import FIGURES
from infermeter._model.note import Note
from infermeter._model.result import Point
from infermeter._model.study import Recommendation, Study


def conclude(points: list[Point], study: Study, command: Callable[[Point], str]) -> tuple[Study, list[Note]]:
    """`points` carry their `pareto` marks."""
    on_front = [point for point in points if point.pareto]
    ties = [
        place
        for place, point in enumerate(points)
        if not point.pareto and any(within_noise(point, best, study) for best in on_front)
    ]
    recommended, findings = [], []
    for cohort in dict.fromkeys(point.cohort for point in points):
        pairs = {place: objectives(point, study) for place, point in enumerate(points) if point.cohort == cohort}
        fit = {place: pair for place, pair in pairs.items() if pair and ((slo := points[place].slo) is None or slo.met)}
        if not fit:
            why = "meets the SLO. Widen the space or lower the load" if any(pairs.values()) else "gave a valid point"
            findings.append(Note("no_setting", f"Cohort {cohort}: no setting {why}."))
            continue
        best = max(fit, key=lambda place: (fit[place][1], -fit[place][0]))
        equals = [place for place in fit if place != best and within_noise(points[place], points[best], study)]
        recommended.append(Recommendation(cohort=cohort, point=best, command=command(points[best]), ties=equals))
        findings.append(Note("recommended", _in_words(points[best], fit[best], len(equals), study)))
        findings += _unranked([points[place] for place in pairs], fit[best][1], study)
    return structs.replace(study, ties=ties, recommended=recommended), findings


def _unranked(points: list[Point], best_throughput: float, study: Study) -> Iterator[Note]:
    """The fastest setting is the first that the client cannot keep up with, so its absence must not pass unsaid."""
    rivals = [
        (pair[1], point)
        for point in points
        if point.valid is False
        and (pair := objectives(structs.replace(point, valid=None), study))
        and pair[1] > best_throughput
        and not (point.slo and any(rule.met is False for rule in point.slo.rules))
    ]
    if rivals:
        throughput, point = max(rivals, key=lambda rival: rival[0])
        yield Note(
            "unranked",
            f"Cohort {point.cohort}: {describe(point.config)} may be better. It gave {throughput:,.1f} against "
            f"{best_throughput:,.1f}, but is not ranked, because the client did not keep up. Measure again with "
            "more --workers or on a quieter machine.",
        )


def describe(config: dict[str, Any]) -> str:
    return " ".join(str(value) if name == "engine" else f"{name}={value}" for name, value in config.items())


def _in_words(point: Point, pair: tuple[float, float], ties: int, study: Study) -> str:
    metric, _, statistic = study.latency.partition(".")
    latency, rate = FIGURES[metric], FIGURES[study.throughput.partition(".")[0]]
    unit = f"{rate.label.lower()}/s" if rate.unit == "/s" else rate.unit
    return (
        f"Cohort {point.cohort}: {describe(point.config)} gives the most throughput"
        f"{' within the SLO' if point.slo else ''}, {pair[1]:,.1f} {unit}{' per GPU' if study.per_gpu else ''} at "
        f"{point.load}, with {latency.label} {statistic} of {pair[0]:,.1f} {latency.unit}".rstrip()
        + (f". Within noise of it: {ties} more." if ties else ".")
    )
