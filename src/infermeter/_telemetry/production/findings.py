"""The conclusions of an observation, in words: findings about the fleet, and warnings about its figures."""

import statistics
from collections.abc import Callable, Iterator, Sequence

from infermeter._model.note import Note
from infermeter._model.observation import OBSERVED_DISTRIBUTIONS, Group
from infermeter._model.observe import Window
from infermeter._telemetry.catalogue import is_gpu
from infermeter._telemetry.production.figures import histograms
from infermeter._telemetry.readings import Readings

STANDS_OUT = 1.5  # times the median of a replica's peers
FEWEST_REQUESTS = 30  # a mean of fewer says little
_MOST_NAMED = 5


def figure(group: Group, key: str) -> float | None:
    name, _, statistic = key.partition(".")
    value = group.metrics.get(name)
    value = value.get(statistic) if statistic and value else value
    return value if isinstance(value, int | float) else None


def pool_summary(pool: Group) -> Note:
    facts = []
    if (requests := figure(pool, "requests")) is not None:
        facts.append(f"about {requests:,.0f} requests" if requests else "no requests")
    if (output_tps := figure(pool, "output_tps")) is not None:
        facts.append(f"{_number(output_tps)} output tokens/s")
    key = "ttft_ms" if figure(pool, "ttft_ms.p95") is not None else "e2e_ms"
    if (p95 := figure(pool, f"{key}.p95")) is not None:
        facts.append(f"{OBSERVED_DISTRIBUTIONS[key][0]} p95 {_quantile(p95, pool.metrics[key]['p95_bucket'])}")
    size = "1 replica" if pool.replicas == 1 else f"{pool.replicas} replicas"
    return Note("pool_summary", f"Pool {pool.name} ({size}): {', '.join(facts) or 'no data on its traffic'}.")


def outliers(pool: str, replicas: Sequence[Group]) -> Iterator[Note]:
    """Replicas that are slow or overloaded next to the median of the others in their pool."""
    busy = [replica for replica in replicas if _has_traffic(replica)]
    queue, waiting = _above_peers(busy, "queue_ms.mean", 100), _above_peers(busy, "waiting.mean", 1)
    prompts = _above_peers(busy, "input_tokens.mean", 0)
    if queued := queue | {name: waiting[name] for name in waiting if name not in queue}:
        cases = [
            f"{name} queues requests for {_time(own)} on average, its peers for {_time(peers)}"
            if name in queue
            else f"{name} has {_number(own)} requests waiting on average, its peers {_number(peers)}"
            for name, (own, peers) in queued.items()
        ]
        advice = "Check how the router spreads long prompts and sessions."
        yield Note("overloaded_replica", f"Overloaded next to its peers in pool {pool}: {_some(cases)}. {advice}")
    slow: dict[str, str] = {}
    for key, margin in ("tpot_ms", 2), ("itl_ms", 2), ("ttft_ms", 50), ("e2e_ms", 50):
        if key == "e2e_ms" and any(figure(replica, "ttft_ms.mean") for replica in busy):
            break  # it follows the length of the replies, so it is the last resort
        for name, (own, peers) in _above_peers(busy, f"{key}.mean", margin).items():
            cause = ", though its prompts are longer" if name in prompts else ""
            label = OBSERVED_DISTRIBUTIONS[key][0]
            slow.setdefault(name, f"{name} has a mean {label} of {_time(own)}, its peers {_time(peers)}{cause}")
    if slow:
        advice = "Check its load, its GPUs' clocks and its settings."
        yield Note("slow_replica", f"Slow next to its peers in pool {pool}: {_some(list(slow.values()))}. {advice}")
    present = [replica for replica in replicas if not figure(replica, "missing_s")]
    if loaded := _above_peers(present, "requests", FEWEST_REQUESTS):
        cases = [f"{name} took {own:,.0f} requests, its peers {peers:,.0f}" for name, (own, peers) in loaded.items()]
        yield Note("uneven_load", f"Load is uneven in pool {pool}: {_some(cases)}. Check the router's weights.")
    idle = [replica.name for replica in present if figure(replica, "requests") == 0]
    if idle and busy:
        yield Note("idle_replica", f"In pool {pool}, {_some(idle, ', ')} took no request. Check the router's targets.")


def troubles(replicas: Sequence[Group], readings: Sequence[Readings]) -> Iterator[Note]:
    if cases := [
        f"{each.name} (XID {', '.join(map(str, sorted(set(each.xid_codes))))})" for each in readings if each.xid_codes
    ]:
        message = f"GPUs report errors on {_some(cases, ', ')}. A code stays until the next one, so it may be older"
        yield Note("gpu_xid_errors", f"{message} than the window. Look for Xid in that node's kernel log.")
    if cases := _share_of_requests(replicas, "preemptions"):
        message = f"Requests were preempted on {_some(cases, ', ')}: the KV cache ran out."
        yield Note("preemptions", f"{message} Give it more memory, or allow fewer sequences.")
    if cases := _share_of_requests(replicas, "failed_requests"):
        message = f"Requests ended in an abort or an error on {_some(cases, ', ')}."
        yield Note("failed_requests", f"{message} An abort is often a client that gave up waiting.")


def incomparable(pools: Sequence[Group]) -> Iterator[Note]:
    """For each trait of the traffic, the two pools furthest apart in it."""
    traits: list[tuple[str, Callable[[Group], float | None], float | None]] = [
        ("a mean output of {} tokens against {}", lambda pool: _mean_length(pool, "output"), 2),
        ("a mean input of {} tokens against {}", lambda pool: _mean_length(pool, "input"), 2),
        ("{} of requests ending on length against {}", _length_share, None),
        ("{} prefix hits against {}", lambda pool: figure(pool, "prefix_hit_rate"), None),
        ("{} requests/s per replica against {}", _rate_per_replica, 3),
    ]
    busy = [pool for pool in pools if _has_traffic(pool)]
    differences: dict[tuple[str, ...], list[str]] = {}
    for wording, trait, factor in traits:
        values = {pool.name: value for pool in busy if (value := trait(pool)) is not None}
        low, high = min(values.values(), default=0), max(values.values(), default=0)
        if high > factor * low if factor else high - low > 0.4:
            ends = min(values, key=values.__getitem__), max(values, key=values.__getitem__)
            pair = ends[::-1] if ends[::-1] in differences else ends
            shown = (_number(values[name]) if factor else f"{values[name]:.0%}" for name in pair)
            differences.setdefault(pair, []).append(wording.format(*shown))
    for (first, second), ways in differences.items():
        yield Note(
            "incomparable_pools",
            f"Pools {first} and {second} serve traffic too different to compare: {first} has {'; '.join(ways)}. "
            "Their latencies and throughput say nothing about their hardware. To compare them, send both the same "
            "load with run.",
        )


def health_probes(replicas: Sequence[Group], duration_s: float) -> Iterator[Note]:
    """A probe comes between once a second and once in ten minutes."""
    counts = {replica.name: _one_token_spike(replica) for replica in replicas}
    probed = [replica for replica in replicas if max(5, duration_s / 600) <= counts[replica.name] <= 1.1 * duration_s]
    for pool in dict.fromkeys(replica.pool for replica in probed):
        own = [replica for replica in probed if replica.pool == pool]
        probes, requests = sum(counts[each.name] for each in own), sum(figure(each, "requests") or 0 for each in own)
        if probes >= 0.002 * requests:
            share = f", {probes / requests:.1%} of their requests" if requests >= probes else ""
            yield Note(
                "health_probes",
                f"In pool {pool}, {_some([each.name for each in own], ', ')} got about "
                f"{probes / len(own) * 3600 / duration_s:,.0f} one-token requests an hour each{share}. These are "
                "probably health probes: they inflate the request counts and pull the mean lengths and latencies down.",
            )


def interruptions(readings: Sequence[Readings], window: Window) -> Iterator[Note]:
    if cases := [each.name + f" ({each.resets:g} times)" * (each.resets > 1) for each in readings if each.resets]:
        message = f"Counters began again on {_some(cases, ', ')}, which points to a restart."
        yield Note("restarts", f"{message} What a replica did between its last scrape and the restart is not counted.")
    clock = "%H:%M:%S" if window.duration_s < 600 else "%H:%M" if window.duration_s <= 86400 else "%m-%d %H:%M"
    cases = []
    for replica in readings:
        if replica.missing_s:
            spans = [" to ".join(f"{window.moment(at):{clock}}" for at in gap) for gap in replica.gaps]
            where = f" ({_some(spans, ', ')})" if spans else ""
            cases.append(f"{replica.name} for about {_time(replica.missing_s * 1000)}{where}")
    if cases:
        yield Note(
            "scrape_gaps",
            f"There are no samples of {_some(cases)}. Counters bridge a gap unless the replica restarted in it; levels "
            "and peaks miss it, and rates are still over the whole window.",
        )


def unevenly_measured(pool: str, members: Sequence[Readings]) -> Iterator[Note]:
    """What keeps a pool's figures from being those of all its replicas."""
    coarse = [
        label
        for key, (label, _) in OBSERVED_DISTRIBUTIONS.items()
        if len({frozenset(counts) for counts in histograms(members, key)}) > 1
        or any(key in member.mixed_layouts for member in members)
    ]
    if coarse:
        yield Note(
            "bucket_layouts",
            f"In pool {pool}, the histograms of {', '.join(coarse)} have different buckets, as different engine "
            "versions do. They were merged at the bounds that all share, so their quantiles are coarser, or missing.",
        )
    exposed = [{"GPUs" if is_gpu(key) else key.partition(".")[0] for key in member.sources} for member in members]
    everything = set().union(*exposed)
    cases = [
        f"{member.name} has no data on {_some(sorted(everything - own), ', ')}"
        for member, own in zip(members, exposed, strict=True)
        if own != everything
    ]
    if cases:
        message = f"In pool {pool}, {_some(cases)}. The pool's figures for these cover only the other replicas."
        yield Note("missing_metrics", message)


def _above_peers(replicas: Sequence[Group], key: str, margin: float) -> dict[str, tuple[float, float]]:
    """Those that stand out by a factor and by a margin, worst first: their value, and the median of the others."""
    ranked = sorted((value, replica.name) for replica in replicas if (value := figure(replica, key)) is not None)
    if len(ranked) < 2:
        return {}
    # Only the upper half can stand out, and leaving out any one of that half gives the same median.
    peers = statistics.median_high(value for value, _ in ranked[:-1])
    return {name: (own, peers) for own, name in reversed(ranked) if own >= max(STANDS_OUT * peers, peers + margin)}


def _one_token_spike(replica: Group) -> float:
    """One-token requests, unless those of a few tokens are about as common: that is just short traffic."""
    buckets = replica.buckets.get("max_tokens") or replica.buckets.get("output_tokens")
    if not buckets or buckets.bounds[0] != 1:
        return 0
    per_length = buckets.counts[1] / (buckets.bounds[1] - 1) if len(buckets.bounds) > 1 else 0
    return buckets.counts[0] if buckets.counts[0] >= 3 * per_length else 0


def _has_traffic(group: Group) -> bool:
    requests = figure(group, "requests")
    return bool(figure(group, "output_tps")) if requests is None else requests >= FEWEST_REQUESTS


def _share_of_requests(replicas: Sequence[Group], key: str) -> list[str]:
    """The replicas where this count is at least 1% of the requests."""
    counts = [(figure(replica, key) or 0, replica) for replica in replicas]
    return [
        f"{replica.name} ({count:,.0f} times)"
        for count, replica in sorted(counts, key=lambda pair: -pair[0])
        if count >= max(1, 0.01 * (figure(replica, "requests") or 0))
    ]


def _mean_length(pool: Group, side: str) -> float | None:
    tokens, requests = figure(pool, f"total_{side}_tokens"), figure(pool, "requests")
    return figure(pool, f"{side}_tokens.mean") or (tokens / requests if tokens and requests else None)


def _length_share(pool: Group) -> float | None:
    reasons = pool.metrics["finish_reasons"] or {}
    return float(reasons.get("length", 0) / sum(reasons.values())) if any(reasons.values()) else None


def _rate_per_replica(pool: Group) -> float | None:
    rate = figure(pool, "request_rps")
    return None if rate is None else rate / (pool.replicas or 1)


def _quantile(value: float, bucket: Sequence[float | None] | None) -> str:
    if not bucket:
        return _time(value)
    low, high = bucket[0] or 0, bucket[1]
    if high is None:
        return f"over {_time(low)}"
    return f"about {_time(value)} (between {_time(low)} and {_time(high)})" if low else f"under {_time(high)}"


def _time(ms: float) -> str:
    return f"{_number(ms)} ms" if ms < 1000 else f"{ms / 1000:.2f} s" if ms < 120_000 else f"{ms / 60_000:,.0f} min"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _some(items: Sequence[str], separator: str = "; ") -> str:
    rest = len(items) - _MOST_NAMED
    return separator.join(items[:_MOST_NAMED]) + (f"{separator}and {rest:,} more" if rest > 0 else "")
