"""Names and figures for the exports that people read."""

from infermeter._model.record import DEFAULT_COHORT
from infermeter._model.result import Point, RuleVerdict


def point_names(points: list[Point]) -> list[str]:
    """Each one's load, after whatever else sets it apart."""
    facts = [point.config | point.workload for point in points]
    keys = dict.fromkeys(key for each in facts for key in each)
    varying = [key for key in keys if len({repr(each.get(key)) for each in facts}) > 1]
    names = []
    for point, each in zip(points, facts, strict=True):
        cohort = [point.cohort] if point.cohort != DEFAULT_COHORT else []
        names.append(", ".join([*cohort, *(f"{key}={each[key]}" for key in varying if key in each), str(point.load)]))
    return names


def amount(value: float | None, unit: str = "") -> str:
    if value is None:
        return "–"
    if unit == "share":
        return f"{100 * value:.4g}%"
    return (f"{value:,.0f}" if value >= 1000 else f"{value:.4g}") + (f" {unit}" if unit else "")


def rule_outcome(rule: RuleVerdict) -> str:
    if rule.value is None:
        return f"{rule.key} was not measured" if rule.met is None else f"too many requests failed to bound {rule.key}"
    if rule.per_request:
        return f"{amount(rule.value, 'share')} of requests met it"
    return f"{rule.key} was {amount(rule.value, rule.unit)}"
