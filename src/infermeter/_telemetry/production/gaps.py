"""Finds the stretches without samples, from how many fell in each step."""

import statistics
from collections.abc import Sequence
from itertools import groupby, pairwise

FEWEST_MISSED = 2.5  # scrapes in a row; one or two can fall on the other side of a step's edge


def scrape_interval(counts: Sequence[float], step_s: float) -> float | None:
    filled = [index for index, count in enumerate(counts) if count]
    if len(filled) < 2:
        return None
    distance = statistics.median(after - before for before, after in pairwise(filled))
    return step_s * distance / statistics.median(counts[index] for index in filled)


def find_gaps(counts: Sequence[float], step_s: float, interval_s: float) -> tuple[list[tuple[float, float]], float]:
    """Each gap's start and end, to a step, and the time that all of them lack."""
    expected, gaps, missing_s, position = step_s / interval_s, [], 0.0, 0
    # A step of many scrapes may be one short with nothing amiss.
    enough = expected - 1 if expected >= 3 else expected
    for short, group in groupby(counts, key=lambda count: count < enough - 1e-9):
        run = list(group)
        # Where steps are shorter than the interval, some are empty between any two scrapes.
        missed = expected * len(run) - sum(run) - max(0, 1 - expected)
        if short and missed >= FEWEST_MISSED and (expected >= 3 or 0 in run):
            gaps.append((position * step_s, (position + len(run)) * step_s))
            missing_s += missed * interval_s
        position += len(run)
    return gaps, missing_s
