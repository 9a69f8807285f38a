"""A fleet over a window, from whatever source, and the result that it gives."""

from dataclasses import dataclass, field
from typing import Any

from infermeter._model.note import Note
from infermeter._model.observation import Group, Observation, Query
from infermeter._model.observe import Window
from infermeter._telemetry.production import findings
from infermeter._telemetry.production.figures import SeriesByName, by_pool, pool_group, replica_group
from infermeter._telemetry.readings import Readings
from infermeter._telemetry.under_load.figures import source_names

ONLY_POOL = "all"
_NOTES = [
    "Figures are the engines' own: they leave out the network, the gateway and requests that never arrived.",
    "A finish reason says how the engine ended a request, not that its client succeeded.",
    "A quantile is known only to lie in its bucket. A pool's comes from its replicas' merged buckets.",
    "A figure without a series is no data, not zero.",
]
_ESTIMATES = "Counts are Prometheus's estimates of counter increases, so they need not be whole."
_NOTES_BY_SOURCE = {
    "prometheus": [_ESTIMATES],
    "import": [
        _ESTIMATES,
        "An imported quantile without a bucket was interpolated in one that the file does not give.",
    ],
}


@dataclass
class Fleet:
    source: str
    window: Window
    replicas: list[Readings]
    rate_window_s: float | None = None
    pool_quantiles: dict[str, SeriesByName] = field(default_factory=dict)  # by pool
    queries: list[Query] = field(default_factory=list)
    warnings: list[Note] = field(default_factory=list)
    declared: dict[str, Any] = field(default_factory=dict)
    anonymized: bool = False

    def groups(self) -> tuple[list[Group], list[Group]]:
        """The replicas and the pools."""
        duration_s = self.window.duration_s
        pools = by_pool(self.replicas).items()
        return (
            [replica_group(replica, duration_s) for replica in self.replicas],
            [pool_group(members, duration_s, self.pool_quantiles.get(name, {})) for name, members in pools],
        )

    def sections(self, replicas: list[Group], pools: list[Group]) -> dict[str, Any]:
        """The fields of an observed result."""
        found, warnings = [findings.pool_summary(pool) for pool in pools], [*self.warnings]
        if simulated := sum("simulated" in replica.sources for replica in self.replicas):
            message = f"{simulated} of these replicas are infermeter's simulated server: their figures are simulated."
            warnings.append(Note("simulated_server", message))
        warnings += findings.incomparable(pools)
        warnings += findings.interruptions(self.replicas, self.window)
        warnings += findings.health_probes(replicas, self.window.duration_s)
        groups = {replica.name: replica for replica in replicas}
        for name, members in by_pool(self.replicas).items():
            found += findings.outliers(name, [groups[member.name] for member in members])
            warnings += findings.unevenly_measured(name, members)
        found += findings.troubles(replicas, self.replicas)
        return {
            "findings": found,
            "warnings": warnings,
            "replicas": replicas,
            "pools": pools,
            "observation": self._observation(),
        }

    def _observation(self) -> Observation:
        window = self.window
        sources = dict.fromkeys(item for replica in self.replicas for item in replica.sources.items())
        names: dict[str, list[str]] = {}
        for signal, source in sources:
            for ours, theirs in source_names({signal: source}).items():
                if theirs and theirs not in names.get(ours, []):
                    names.setdefault(ours, []).append(theirs)
        caveats = dict.fromkeys(source.caveat for _, source in sources if source.caveat)
        precision = "seconds" if self.source == "scrape" else "auto"  # queries can be run again at just this time
        return Observation(
            start=window.moment(0).isoformat(timespec=precision),
            end=window.moment(window.duration_s).isoformat(timespec=precision),
            duration_s=round(window.duration_s, 3),
            timezone=str(window.zone),
            source=self.source,
            step_s=window.step_s,
            rate_window_s=self.rate_window_s,
            anonymized=self.anonymized,
            declared=self.declared,
            sources=names,
            notes=[*_NOTES_BY_SOURCE.get(self.source, []), *_NOTES, *caveats],
            queries=self.queries,
        )
