"""A comparison in words."""

from collections import Counter
from collections.abc import Iterator

from infermeter._metrics.diagnosis.words import label
from infermeter._model.capacity import Capacity
from infermeter._model.comparison import PointComparison
from infermeter._model.note import Note
from infermeter._model.result import Result
from infermeter._model.slo import ERRORS

_NAMED = 3


def findings(points: list[PointComparison], unmatched: int) -> Iterator[Note]:
    gates = [(point, gate) for point in points for gate in point.gates]
    for passed, code, words in ((False, "gate_failed", "failed"), (None, "gate_undecided", "cannot be decided")):
        if found := [(point, gate) for point, gate in gates if gate.passed is passed]:
            point, gate = max(found, key=lambda pair: pair[1].repeats_needed or 0)
            yield Note(code, f"The gate {gate.rule} {words} at {point.name}: {gate.message}{_and_the_rest(len(found))}")
            break
    changes = [(point, change) for point in points for change in point.changes]
    for verdict in ("worse", "better"):
        moved = sorted((pair for pair in changes if pair[1].verdict == verdict), key=lambda p: -abs(p[1].change or 0))
        if moved:
            named = "; ".join(
                f"{label(change.key)} {change.change:+.1%} at {point.name}" for point, change in moved[:_NAMED]
            )
            more = f"; and {len(moved) - _NAMED} more" if len(moved) > _NAMED else ""
            yield Note(verdict, f"{verdict.capitalize()} in {len(moved)} of {len(changes)} figures: {named}{more}.")
    verdicts = {change.verdict for _, change in changes if change.key != ERRORS or change.verdict != "within noise"}
    if points and not verdicts & {"worse", "better", "changed"}:
        if "within noise" in verdicts:
            yield Note("within_noise", "Every change that can be judged is within noise.")
        else:
            yield Note("not_judged", "The changes are shown, but none can be judged; the warnings say why.")
    if unmatched or not points:
        message = (
            f"There is no match for {unmatched} of the points" if points else "No point of the one matches the other"
        )
        yield Note("unmatched", f"{message}. Measure both with the same load shape, levels and lengths.")


def capacities(base: Result, new: Result) -> Iterator[Note]:
    if base.capacity and new.capacity:
        before, after = _in_words(base.capacity), _in_words(new.capacity)
        yield Note("capacity", f"The base found a capacity of {before}, the new result {after}. No gate judges this.")


def _in_words(found: Capacity) -> str:
    if found.level is None:
        return "none"
    load = f"{found.shape} {found.level:,g}"
    return load if found.limit == "slo" else f"at least {load}"


def without_echoes(warnings: list[Note]) -> list[Note]:
    """The first of each kind that points raise stands for the rest."""
    counts = Counter(note.code for note in warnings if note.message.startswith("At "))
    kept: dict[str, Note] = {}
    for note in warnings:
        kind = note.code if counts[note.code] else note.message
        kept.setdefault(kind, Note(note.code, note.message + _and_the_rest(counts[note.code])))
    return list(kept.values())


def _and_the_rest(count: int) -> str:
    return f" The same goes for {count - 1} more." if count > 1 else ""
