"""Histograms: merging them, and quantiles that say which bucket they lie in."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

from infermeter._model.observation import Buckets


def merge(histograms: Sequence[Mapping[str, float]]) -> Buckets | None:
    """Sums cumulative counts at the bounds that all have, the only ones where the sum is right."""
    shared = set(histograms[0]).intersection(*histograms) if histograms else set()
    if "inf" not in shared or len(shared) < 2:
        return None
    bounds = sorted(shared, key=float)
    # Prometheus estimates each bucket's increase apart, so one may come out a little below the one before.
    cumulative = accumulate((sum(counts[bound] for counts in histograms) for bound in bounds), max)
    return Buckets([float(bound) for bound in bounds[:-1]], [high - low for low, high in pairwise([0, *cumulative])])


def quantile(buckets: Buckets, share: float) -> tuple[float, list[float | None]] | None:
    """Interpolated as Prometheus does, with its bucket. In the open top bucket it is that bucket's lower bound."""
    rank, below = share * sum(buckets.counts), 0.0
    for (low, high), count in zip(pairwise([0.0, *buckets.bounds, math.inf]), buckets.counts, strict=True):
        if count and below + count >= rank * (1 - 1e-12):
            if high == math.inf:
                return low, [low, None]
            return min(low + (high - low) * (rank - below) / count, high), [low, high]
        below += count
    return None
