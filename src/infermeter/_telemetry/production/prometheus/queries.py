"""Reads a fleet's window from Prometheus. Each query covers all replicas, so their number adds no query."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from infermeter._model.errors import MeasurementError
from infermeter._model.observe import Window
from infermeter._telemetry.catalogue import GAUGES, GPU_IDENTITY, Matcher, Source, is_gpu
from infermeter._telemetry.production.figures import (
    GAUGE_SERIES,
    QUANTILE_SERIES,
    RATE_SERIES,
    SeriesByName,
    by_pool,
    histograms,
)
from infermeter._telemetry.production.fleet import Fleet
from infermeter._telemetry.production.gaps import find_gaps, scrape_interval
from infermeter._telemetry.production.prometheus.client import Ask, Prometheus, Row
from infermeter._telemetry.production.prometheus.discovery import CONTAINER_MEMORY, Discovery, Replica
from infermeter._telemetry.production.prometheus.promql import any_of, by, duration, once, selector
from infermeter._telemetry.readings import Level, Readings
from infermeter._telemetry.scraping.page import Labels

_MEAN_ONLY = ("gpu_memory_free_gib", "gpu_memory_reserved_gib", "gpu_memory_total_gib", "spec_acceptance_rate")
_MAX_SUBQUERY_STEPS = 2000
_MOST_NAMED_REPLICAS = 30  # keeps the URL short
Take = Callable[[Readings, Row], None]


class Question(NamedTuple):
    ask: Ask
    owner: Callable[[Labels], Replica | None]
    signal: str
    source: Source
    take: Take


class History:
    def __init__(self, store: Prometheus, fleet: Discovery, window: Window) -> None:
        self._store, self._fleet, self._window = store, fleet, window
        self._readings = [replica.readings for replica in fleet.replicas]
        self._span = duration(window.duration_s)
        self._intervals: list[float] = []

    def survey(self) -> Fleet:
        window = self._window
        self._put(list(self._presence()))
        slowest, quickest = max(self._intervals, default=60.0), min(self._intervals, default=15.0)
        rate_window_s = round(max(window.step_s, min(5 * window.step_s, 300), 4 * slowest), 3)
        resolution = duration(max(quickest, window.duration_s / _MAX_SUBQUERY_STEPS))
        sources = dict.fromkeys(item for readings in self._readings for item in readings.sources.items())
        questions = list(self._restarts())
        for signal, source in sources:
            questions += self._levels(signal, source, resolution) if signal in GAUGES else self._counts(signal, source)
            questions += self._series(signal, source, rate_window_s, max(window.step_s, 1.5 * slowest))
        self._put(questions)
        self._check_layouts()
        if not any(readings.counts or readings.levels for readings in self._readings):
            causes = " ".join(note.message for note in self._store.warnings())
            raise MeasurementError(f"The replicas were found, but none of their figures. {causes}")
        for readings in self._readings:
            _drop_rates_across_gaps(readings, window, rate_window_s)
            if CONTAINER_MEMORY not in readings.levels:
                readings.sources.pop(CONTAINER_MEMORY, None)
        pool_quantiles = self._pool_quantiles(rate_window_s)
        warnings = [*self._store.warnings(), *self._fleet.warnings]
        return Fleet("prometheus", window, self._readings, rate_window_s, pool_quantiles, self._store.queries, warnings)

    def _put(self, questions: list[Question]) -> None:
        asks = list({question.ask.promql: question.ask for question in questions}.values())
        answers = dict(zip((ask.promql for ask in asks), self._store.ask(asks), strict=True))
        for question in questions:
            for row in answers[question.ask.promql] or []:
                replica = question.owner(row.metric)
                # A replica that has a signal under two names is read through one.
                chosen = replica and replica.readings.sources.get(question.signal) == question.source
                if replica and chosen and (row.values or math.isfinite(row.value[1])):
                    question.take(replica.readings, row)

    def _question(
        self, purpose: str, signal: str, source: Source, promql: str, take: Take, ranged: bool = False
    ) -> Question:
        fleet = self._fleet
        owner = (fleet.gpus if is_gpu(signal) else fleet.containers if signal == CONTAINER_MEMORY else fleet).owner
        return Question(Ask(purpose, promql, ranged), owner, signal, source, take)

    def _selector(self, signal: str, source: Source) -> str:
        """--match speaks of the engines' labels, which other exporters lack."""
        matchers = self._fleet.selection.matchers if source.engine else ()
        if signal == CONTAINER_MEMORY and (namespaces := self._fleet.values_of("namespace")):
            matchers = (Matcher("namespace", "=~", any_of([*namespaces, ""])),)
        return selector(source.metric, [*source.where, *matchers])

    def _per_replica(self, operator: str, signal: str, source: Source, expression: str, *, parts: bool = True) -> str:
        """Combines a replica's series, each process, GPU or container counted once."""
        fleet = self._fleet
        if is_gpu(signal):
            return by(operator, fleet.gpus.labels, by("max", (*fleet.gpus.labels, *GPU_IDENTITY), expression))
        if signal == CONTAINER_MEMORY:
            return by(operator, fleet.containers.labels, by("max", (*fleet.containers.labels, "container"), expression))
        return by(operator, (*fleet.labels, source.part if parts else ""), once(source, expression))

    def _first_of(self, *signals: str) -> dict[tuple[str, Source], None]:
        """For every replica, the first of these signals that it has."""
        owned = ([(name, each.sources[name]) for name in signals if name in each.sources] for each in self._readings)
        return dict.fromkeys(items[0] for items in owned if items)

    def _presence(self) -> Iterator[Question]:
        window = self._window

        def take(readings: Readings, row: Row) -> None:
            if readings.samples is not None:
                return
            by_step = {round((window.end - at) / window.step_s): count for at, count in row.values}
            counts = [by_step.get(back, 0) for back in reversed(range(window.steps))]
            readings.samples = sum(counts)
            if interval_s := scrape_interval(counts, window.step_s):
                self._intervals.append(interval_s)
                readings.gaps, readings.missing_s = find_gaps(counts, window.step_s, interval_s)

        for signal, source in self._first_of("running", "waiting", "output_tokens", "requests", "ttft_ms.count"):
            # A millisecond short, since Prometheus 2 counts a sample on a step's edge in both steps.
            counted = f"count_over_time({self._selector(signal, source)}[{duration(window.step_s - 0.001)}])"
            promql = self._per_replica("max", signal, source, counted, parts=False)
            yield self._question("samples and gaps", signal, source, promql, take, ranged=True)

    def _restarts(self) -> Iterator[Question]:
        def take(readings: Readings, row: Row) -> None:
            readings.resets = max(readings.resets or 0, row.value[1])

        for signal, source in self._first_of("output_tokens", "requests", "input_tokens", "ttft_ms.count"):
            resets = f"resets({self._selector(signal, source)}[{self._span}])"
            promql = self._per_replica("max", signal, source, resets, parts=False)
            yield self._question("counter resets", signal, source, promql, take)

    def _counts(self, signal: str, source: Source) -> Iterator[Question]:
        def take(readings: Readings, row: Row) -> None:
            if reading := _read(source, row):
                counts = readings.counts.setdefault(signal, {})
                counts[reading[0]] = counts.get(reading[0], 0) + reading[1]

        increase = f"increase({self._selector(signal, source)}[{self._span}])"
        yield self._question(signal, signal, source, self._per_replica("sum", signal, source, increase), take)

    def _levels(self, signal: str, source: Source, resolution: str) -> Iterator[Question]:
        def take(statistic: str, readings: Readings, row: Row) -> None:
            part, value = source.read(row.metric, row.value[1])
            levels = readings.levels.setdefault(signal, {})
            before = levels.get(part, Level())
            value = max(value, before.max or 0) if statistic == "max" else value
            levels[part] = before._replace(**{statistic: value})

        def take_codes(readings: Readings, row: Row) -> None:
            readings.xid_codes = [*(readings.xid_codes or []), *filter(None, [int(row.value[1])])]

        def take_samples(readings: Readings, row: Row) -> None:
            readings.gpu_samples = (readings.gpu_samples or 0) + row.value[1]

        series, combine = self._selector(signal, source), partial(self._per_replica, signal=signal, source=source)
        if signal == "gpu_xid":
            codes = by("max", (*self._fleet.gpus.labels, *GPU_IDENTITY), f"max_over_time({series}[{self._span}])")
            yield self._question(signal, signal, source, codes, take_codes)
            return
        if signal == "simulated":
            return
        # The peak of a sum needs the sum at every moment; a lone series can be read sample by sample.
        combined = f"({combine(GAUGES[signal], expression=series)})[{self._span}:{resolution}]"
        several = signal == CONTAINER_MEMORY or (not is_gpu(signal) and self._has_several_series(source))
        for statistic, operator in [("mean", "avg"), ("max", "max")][: 1 if signal in _MEAN_ONLY else 2]:
            direct = combine(operator, expression=f"{operator}_over_time({series}[{self._span}])")
            promql = f"{operator}_over_time({combined})" if several else direct
            yield self._question(f"{signal}.{statistic}", signal, source, promql, partial(take, statistic))
        if signal == "gpu_util":
            p90 = f"quantile_over_time(0.9, {combined})"
            yield self._question(f"{signal}.p90", signal, source, p90, partial(take, "p90"))
            samples = combine("sum", expression=f"count_over_time({series}[{self._span}])")
            yield self._question("gpu_samples", signal, source, samples, take_samples)

    def _has_several_series(self, source: Source) -> bool:
        """For a broken-down gauge, whether there are several to each part, which its total tells."""
        metrics = [replica.metrics for replica in self._fleet.replicas]
        return any(counts.get(source.metric.removesuffix("_by_reason"), 0) > 1 for counts in metrics)

    def _series(self, signal: str, source: Source, rate_window_s: float, smoothing_s: float) -> Iterator[Question]:
        def take(name: str, readings: Readings, row: Row) -> None:
            readings.series.setdefault(name, {}).update(self._course(row, source.scale))

        series, found = self._selector(signal, source), {}
        rate = f"rate({series}[{duration(rate_window_s)}])"
        for name in (name for name, wanted in RATE_SERIES.items() if wanted == signal):
            found[name] = self._per_replica("sum", signal, source, rate, parts=False)
        for name in (name for name, wanted in QUANTILE_SERIES.items() if wanted == signal):
            found[name] = f"histogram_quantile(0.95, {self._per_replica('sum', signal, source, rate)})"
        for name, (wanted, operator) in GAUGE_SERIES.items():
            if wanted == signal:
                smoothed = f"avg_over_time({series}[{duration(smoothing_s)}])"
                found[name] = self._per_replica(operator, signal, source, smoothed)
        for name, promql in found.items():
            yield self._question(f"{name} over time", signal, source, promql, partial(take, name), ranged=True)

    def _course(self, row: Row, scale: float) -> dict[float, float]:
        start = self._window.start
        return {round(at - start, 3): value * scale for at, value in row.values if math.isfinite(value)}

    def _check_layouts(self) -> None:
        """One replica's sum mixes bucket layouts if, for one, it came back from a restart as another version."""
        signals = {
            source.metric: (signal, source)
            for readings in self._readings
            for signal, source in readings.sources.items()
            if source.part == "le"
        }
        if not signals:
            return
        names = Matcher("__name__", "=~", any_of(signals))
        series = (
            f"last_over_time({selector('', [names, *self._fleet.selection.matchers, *self._doubtful()])}[{self._span}])"
        )
        ask = Ask("bucket layouts", by("count", ("__name__", *self._fleet.labels, "le"), series))
        layouts: dict[str, dict[str, dict[str, float]]] = {readings.name: {} for readings in self._readings}
        for row in self._store.ask([ask])[0] or []:
            replica, item = self._fleet.owner(row.metric), signals.get(row.metric.get("__name__", ""))
            if replica and item and replica.readings.sources.get(item[0]) == item[1] and (found := _read(item[1], row)):
                layout = layouts[replica.readings.name].setdefault(item[0], {})
                layout[found[0]] = layout.get(found[0], 0) + found[1]
        for readings in self._readings:
            for signal, layout in layouts[readings.name].items():
                readings.keep_shared_bounds(signal, layout)

    def _doubtful(self) -> list[Matcher]:
        """Narrows that heavy query to the replicas that restarted or have several engines, while they are few."""
        label, replicas = self._fleet.selection.replica_label, self._fleet.replicas
        doubtful = [
            replica
            for replica in replicas
            if replica.readings.resets != 0
            or any(
                replica.metrics[source.metric] > 1
                for signal, source in replica.readings.sources.items()
                if signal.endswith("_ms.count")
            )
        ]
        values = [value for replica in doubtful or replicas[:1] for value in replica.labels[label]]
        return [Matcher(label, "=~", any_of(values))] if len(values) <= _MOST_NAMED_REPLICAS else []

    def _pool_quantiles(self, rate_window_s: float) -> dict[str, SeriesByName]:
        """Prometheus merges the buckets, so a pool gets these only if its replicas share one metric and one layout."""
        label, pools = self._fleet.selection.pool_label or "model_name", by_pool(self._readings)
        wanted: dict[tuple[str, Source], list[str]] = {}
        for pool, members in pools.items():
            for name, signal in QUANTILE_SERIES.items():
                key, sources = signal.removesuffix(".bucket"), {member.sources.get(signal) for member in members}
                layouts = {frozenset(counts) for counts in histograms(members, key)}
                mixed = len(layouts) > 1 or any(key in member.mixed_layouts for member in members)
                if len(sources) == 1 and not mixed and (source := sources.pop()):
                    wanted.setdefault((name, source), []).append(pool)
        asks = []
        for name, source in wanted:
            rate = f"rate({self._selector(QUANTILE_SERIES[name], source)}[{duration(rate_window_s)}])"
            promql = f"histogram_quantile(0.95, {by('sum', (label, 'le'), once(source, rate))})"
            asks.append(Ask(f"{name} of pools over time", promql, ranged=True))
        found: dict[str, SeriesByName] = {}
        for ((name, source), fit), rows in zip(wanted.items(), self._store.ask(asks), strict=True):
            for row in rows or []:
                if (pool := row.metric.get(label, next(iter(pools)) if len(pools) == 1 else "")) in fit:
                    found.setdefault(pool, {})[name] = self._course(row, source.scale)
        return found


def _drop_rates_across_gaps(readings: Readings, window: Window, rate_window_s: float) -> None:
    """Prometheus divides what it saw by the whole rate window, so a gap would pass for a dip in traffic."""
    gaps = [(start, end) for start, end in readings.gaps if start > 0 and end < window.steps * window.step_s]
    for name in RATE_SERIES.keys() & readings.series.keys():
        readings.series[name] = {
            at: rate
            for at, rate in readings.series[name].items()
            if not any(start < at < end + rate_window_s for start, end in gaps)
        }


def _read(source: Source, row: Row) -> tuple[str, float] | None:
    try:
        return source.read(row.metric, row.value[1])
    except ValueError:  # a bucket without a bound
        return None
