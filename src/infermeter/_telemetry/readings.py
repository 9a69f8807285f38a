"""What is known of one replica over a stretch of time, whether it was scraped, queried or imported.

The figures that a load test and an observation share are made here, from the readings of one replica or several.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from infermeter._telemetry.catalogue import Source

SeriesByName = dict[str, dict[float, float]]  # seconds since the start -> value


class Level(NamedTuple):
    mean: float | None = None
    max: float | None = None
    p90: float | None = None


@dataclass
class Readings:
    """Signals are keyed by their name, then by their part; one that is not broken down has the part ""."""

    name: str = ""
    pool: str = ""
    model: str | None = None
    gpu_model: str | None = None
    sources: dict[str, Source] = field(default_factory=dict)
    counts: dict[str, dict[str, float]] = field(default_factory=dict)  # increases; buckets are cumulative
    levels: dict[str, dict[str, Level]] = field(default_factory=dict)
    series: SeriesByName = field(default_factory=dict)
    gpus: int | None = None
    xid_codes: list[int] | None = None  # one for each GPU that showed an error
    samples: float | None = None
    gpu_samples: float | None = None
    resets: float | None = None
    scrape_interval_s: float | None = None
    missing_s: float | None = None
    gaps: list[tuple[float, float]] = field(default_factory=list)  # seconds since the start
    mixed_layouts: set[str] = field(default_factory=set)  # histograms whose series had different bounds

    def total(self, signal: str) -> float | None:
        return sum(self.counts[signal].values()) if signal in self.counts else None

    def level(self, signal: str) -> Level:
        return self.levels.get(signal, {}).get("", Level())

    def add_count(self, signal: str, part: str, increase: float) -> None:
        counts = self.counts.setdefault(signal, {})
        counts[part] = counts.get(part, 0) + increase

    def add_level(self, signal: str, part: str, statistic: str, value: float) -> None:
        levels = self.levels.setdefault(signal, {})
        level = levels.get(part, Level())
        levels[part] = level._replace(**{statistic: max(value, level.max or 0) if statistic == "max" else value})

    def add_xid(self, code: float) -> None:
        """Of one GPU; 0 says that it had no error."""
        self.xid_codes = self.xid_codes or []
        if code:
            self.xid_codes.append(int(code))

    def keep_shared_bounds(self, signal: str, series_by_bound: Mapping[str, int]) -> None:
        """A sum of cumulative buckets is right only at the bounds that every series has."""
        shared = {bound for bound, count in series_by_bound.items() if count == max(series_by_bound.values())}
        if len(shared) < len(series_by_bound) and signal in self.counts:
            self.counts[signal] = {bound: count for bound, count in self.counts[signal].items() if bound in shared}
            self.mixed_layouts.add(signal.removesuffix(".bucket"))


def known_sum(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def total(members: Sequence[Readings], signal: str) -> float | None:
    return known_sum(member.total(signal) for member in members)


def finished_requests(members: Sequence[Readings]) -> float | None:
    """Every finished request passes through the end-to-end histogram too."""
    return known_sum(member.total("requests" if "requests" in member.counts else "e2e_ms.count") for member in members)


def ratio(members: Sequence[Readings], above: str, below: str) -> float | None:
    """Over the members that have both signals."""
    both = [member for member in members if above in member.counts and below in member.counts]
    divisor = total(both, below)
    return (total(both, above) or 0) / divisor if divisor else None


def mean_of(members: Sequence[Readings], histogram: str) -> float | None:
    return ratio(members, f"{histogram}.sum", f"{histogram}.count")


def prefix_hit_rate(members: Sequence[Readings]) -> float | None:
    if (by_tokens := ratio(members, "prefix_hits", "prefix_queries")) is not None:
        return min(by_tokens, 1.0)
    hits, misses = total(members, "prefix_hit_blocks"), total(members, "prefix_missed_blocks")
    return hits / (hits + misses) if hits is not None and misses is not None and hits + misses else None


def spec_acceptance_rate(members: Sequence[Readings]) -> float | None:
    if (counted := ratio(members, "spec_accepted_tokens", "spec_draft_tokens")) is not None:
        return min(counted, 1.0)
    # SGLang has only a gauge, which stands at 0 where speculation is off.
    means = [mean for member in members if (mean := member.level("spec_acceptance_rate").mean)]
    return sum(means) / len(means) if means else None
