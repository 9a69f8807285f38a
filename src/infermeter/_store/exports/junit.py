"""JUnit XML: a suite per point and a case per SLO rule. What cannot be judged is an error, never a pass."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from infermeter._model.errors import InputError
from infermeter._model.escaping import printable
from infermeter._model.result import Point, Result
from infermeter._store.exports.wording import amount, point_names, rule_outcome

Case = tuple[str, bool | None, str]  # name, whether it passed, what was seen


def render(result: Result) -> str:
    judged = [
        (name, _cases(point), point)
        for name, point in zip(point_names(result.points), result.points, strict=True)
        if point.slo and point.slo.rules
    ]
    if not judged:
        raise InputError("The result has no SLO rules, so JUnit has nothing to report. Measure it with --slo.")
    suites: list[tuple[str, list[Case], Point | None]] = [*judged]
    if result.capacity or result.study:  # a search fails levels on purpose, so only its answer counts
        verdicts = [point.slo.met for _, _, point in judged if point.slo]
        found = result.capacity.level is not None if result.capacity else True in verdicts
        answer = result.findings[0].message if result.findings else f"{verdicts.count(True)} points met the SLO"
        suites = [(result.job, [("meets the SLO", found or (False if False in verdicts else None), answer)], None)]
    if not result.complete:
        suites.append((result.job, [("complete", None, "the job ended early, so this result is partial")], None))

    root = Element("testsuites", name=f"infermeter ({result.kind})")
    for name, cases, point in suites:
        title = printable(f"{name} ({result.kind})")
        suite = SubElement(root, "testsuite", _counts(cases), name=title)
        suite.set("time", f"{(point and point.figure('duration_s')) or 0:.3f}")
        for rule, passed, seen in cases:
            case = SubElement(suite, "testcase", name=printable(rule), classname=title)
            if not passed:
                SubElement(case, "error" if passed is None else "failure", message=printable(seen))
            SubElement(case, "system-out").text = printable(seen)
        notes = [*result.warnings, *(point.warnings if point else ())]
        SubElement(suite, "system-err").text = "\n".join(printable(note.message) for note in notes)
    root.attrib |= _counts([case for _, cases, _ in suites for case in cases])
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _cases(point: Point) -> list[Case]:
    assert point.slo
    if point.valid is False:
        return [(rule.rule, None, "the measurement was invalid: it describes the client") for rule in point.slo.rules]
    cases: list[Case] = [(rule.rule, rule.met, rule_outcome(rule)) for rule in point.slo.rules]
    if point.slo.met is not True and all(passed for _, passed, _ in cases):
        together = f"{amount(point.slo.attainment, 'share')} of requests met all rules at once"
        seen = together if point.slo.attainment is not None else "see the warnings"
        cases.append(("the SLO as a whole", point.slo.met, seen))
    return cases


def _counts(cases: list[Case]) -> dict[str, str]:
    outcomes = [passed for _, passed, _ in cases]
    return {"tests": str(len(cases)), "failures": str(outcomes.count(False)), "errors": str(outcomes.count(None))}
