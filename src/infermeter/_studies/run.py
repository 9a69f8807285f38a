"""`run`: measure each level that was asked for."""

import secrets
from typing import Any, cast

from infermeter._metrics.diagnosis import diagnose, mark_knees
from infermeter._model.errors import InputError
from infermeter._model.flags import RunFlags
from infermeter._model.load import parse_extent, parse_loads
from infermeter._model.note import Note
from infermeter._model.progress import Listener
from infermeter._model.slo import Rule, parse_slo
from infermeter._model.spec import Spec
from infermeter._model.sweep import MAX_MEASUREMENTS, Budget, parse_budget, parse_repeats, parse_stop_rule
from infermeter._model.target import Target, parse_target
from infermeter._model.telemetry import parse_telemetry
from infermeter._model.units import parse_count
from infermeter._model.workload import parse_workloads
from infermeter._studies.dry_run import dry_run
from infermeter._studies.like import apply_like
from infermeter._studies.measuring.bench import Bench
from infermeter._studies.measuring.budget import check_warmup
from infermeter._studies.measuring.session import Saved, Session
from infermeter._studies.measuring.sweep import Course


def parse_specs(flags: RunFlags, seed: int, api: str | None = None) -> list[Spec]:
    """One per point."""
    flags = cast(RunFlags, apply_like(flags))
    loads, extent, slo = parse_loads(flags, trace="trace" in flags), parse_extent(flags), parse_slo(flags)
    workloads = parse_workloads(flags, api)
    if (total := len(loads) * len(workloads) * parse_repeats(flags.get("repeats", 1))) > MAX_MEASUREMENTS:
        raise InputError(f"Levels, lengths and repeats make {total:,} measurements. The limit is {MAX_MEASUREMENTS:,}.")
    return [Spec(load=load, workload=work, extent=extent, slo=slo, seed=seed) for work in workloads for load in loads]


def preview(url: str, flags: RunFlags) -> dict[str, Any]:
    """What `run` would send in each repeat. It makes no folder and contacts no server."""
    target, budget, _ = _parse_job(url, flags)
    parse_telemetry(flags)
    specs = parse_specs(
        flags, parse_count(flags.get("seed", secrets.randbelow(10**9)), "--seed", zero=True), target.api
    )
    check_warmup(budget, specs[0])
    return dry_run(target, specs)


def _parse_job(url: str, flags: RunFlags) -> tuple[Target, Budget, list[Rule]]:
    return parse_target(url, flags), parse_budget(flags), [parse_stop_rule(text) for text in flags.get("stop_if", ())]


def run(url: str, flags: RunFlags, listener: Listener) -> Saved:
    (target, budget, stop_rules), telemetry = _parse_job(url, flags), parse_telemetry(flags)
    with Session("run", [url], flags, listener) as session:
        specs = parse_specs(flags, session.seed, target.api)
        check_warmup(budget, specs[0])
        bench = Bench(session, target, telemetry, [spec.workload for spec in specs])
        bench.check(spec.load for spec in specs)
        session.warn(*_unreached(specs))
        course = Course(bench, budget)
        with course.running():
            course.sweep(specs, parse_repeats(flags.get("repeats", 1)), stop_rules)
        points = mark_knees(course.points())
        return course.finish(points=points, findings=diagnose(points))


def _unreached(specs: list[Spec]) -> list[Note]:
    seated = (spec for spec in specs if spec.load.shape in ("concurrency", "burst", "clients") and spec.extent.requests)
    short = [spec for spec in seated if (spec.extent.requests or 0) < (spec.load.level or 0)]
    return [
        Note(
            "level_not_reached",
            f"--requests {spec.extent.requests} is fewer than {spec.load}, so that load was never on. "
            "Raise --requests, or use --duration.",
        )
        for spec in short[:1]
    ]
