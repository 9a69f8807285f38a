"""`run`: measure each level that was asked for."""

from infermeter._model.flags import RunFlags
from infermeter._model.load import parse_extent, parse_loads
from infermeter._model.progress import Listener
from infermeter._model.slo import parse_slo
from infermeter._model.spec import Spec
from infermeter._model.target import parse_target
from infermeter._model.telemetry import parse_telemetry
from infermeter._model.workload import parse_workloads
from infermeter._studies.bench import Bench
from infermeter._studies.session import Saved, Session


def parse_specs(flags: RunFlags, seed: int) -> list[Spec]:
    loads, extent, slo = parse_loads(flags, trace="trace" in flags), parse_extent(flags), parse_slo(flags)
    return [
        Spec(load=load, workload=workload, extent=extent, slo=slo, seed=seed)
        for workload in parse_workloads(flags)
        for load in loads
    ]


def run(url: str, flags: RunFlags, listener: Listener) -> Saved:
    target, telemetry = parse_target(url, flags), parse_telemetry(flags)
    with Session("run", [url], flags, listener) as session:
        specs = parse_specs(flags, session.seed)
        bench = Bench(session, target, telemetry, [spec.workload for spec in specs])
        bench.check(spec.load for spec in specs)
        with session.salvaging(), bench:
            for spec in specs:
                bench.measure(spec)
        return session.finish()
