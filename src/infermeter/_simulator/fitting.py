"""Finds the profile that best explains measured points.

The step costs are fitted by least squares on logarithms, under weak priors that are all relative to the measured step
time. What changes the schedule (the limits, the size of a step, how lengths vary) is searched around that.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from infermeter._model.errors import import_extra
from infermeter._model.fitted import UNLIMITED, Limit
from infermeter._model.profile import MAX_MS, Profile
from infermeter._simulator.case import Case
from infermeter._simulator.replay import Replay
from infermeter._simulator.replica import Floats

# Each cost's likely size as a share of the quickest measured step, and the deviation of its logarithm.
_PRIORS = {
    "step_ms": (0.8, 1.0),  # reading the weights is most of a small batch's step
    "sequence_ms": (0.02, 2.0),
    "context_ms": (0.004, 1.0),  # 1,000 tokens of KV are some tenths of a percent of the weights
    "prefill_ms": (0.005, 2.0),  # an accelerator computes a few hundred tokens in the time that it reads the weights
    "prefill_step_ms": (0.5, 1.5),
    "overhead_ms": (1.0, 1.5),
}
_EXPONENT_PRIOR = (0.8, 0.4)
_ATTENTION_PRIOR = (0.02, 1.0)  # of prefill_ms: attention equals the rest of a layer at some 50,000 tokens
_SPREADS = (0.05, 0.0, 0.3)  # lengths that vary a little, not at all, or widely
_BATCHED_TOKENS = (8192, 2048)  # the engines' usual defaults
_EVIDENCE = 4.0  # what a less likely explanation must gain, in squared tolerances
_OUTLIER = 2.0  # tolerances, past which a figure is not followed any harder
_ROUNDS = 6
_ZOOMS = 8
_SEARCH_REQUESTS, _FINAL_REQUESTS = 400, 1200  # simulated per point, so that the luck of one run does not count


class Solution(NamedTuple):
    profile: Profile
    spread: float  # of lengths that the points state only as a mean
    cost: float

    @property
    def limit(self) -> Limit | None:
        if self.profile.max_seqs < UNLIMITED:
            return "max_seqs"
        return "kv_tokens" if self.profile.kv_tokens < UNLIMITED else None


class Fitter:
    """Keeps the simulated runs, so that the search and the fits on parts of the same points share them."""

    def __init__(self) -> None:
        self._least_squares = import_extra("scipy.optimize", "plan", "Fitting").least_squares
        self._replays: dict[tuple[Case, int, float, int, int], Replay] = {}
        self._latest: dict[Case, tuple[tuple[Profile, float], Replay]] = {}
        self._luck: dict[tuple[Case, float], Floats] = {}  # the kept run's figures / those of an average run

    def fit(self, cases: Sequence[Case]) -> Solution:
        start = Profile(max_seqs=UNLIMITED, kv_tokens=UNLIMITED, batched_tokens=_BATCHED_TOKENS[0])
        start = _with_costs(start, _prior(cases)[0])
        spreads = _SPREADS if any(case.output_spread is None for case in cases) else (0.0,)
        free = self._with_options(cases, Solution(start, spreads[0], math.inf), spreads)
        if not all(case.closed for case in cases):
            free = self._settle(cases, free)
            self._replays.clear()  # an open loop's schedule under the first guess is too far off to search on
            self._luck.clear()
        shown = shown_limit(cases)
        if not shown and free.cost < 2 * _EVIDENCE:
            return self._settle(cases, free)
        limited = self._with_options(cases, self._with_limit(cases, free._replace(spread=spreads[0]), shown), spreads)
        # A limit that no telemetry shows must explain most of the misfit, or noise would pass for one.
        wins = limited.cost < 2 * free.cost + _EVIDENCE if shown else 2 * limited.cost + _EVIDENCE < free.cost
        return self._settle(cases, limited if wins else free)

    def refit(self, cases: Sequence[Case], whole: Solution) -> Solution:
        """On a part of the points, starting from nothing. A limit is kept only if these points run into it too."""
        free = structs.replace(whole.profile, max_seqs=UNLIMITED, kv_tokens=UNLIMITED)
        limited = any(_binds(whole.profile, self.replay(case, free, whole.spread)) for case in cases)
        return self._solve(cases, _with_costs(whole.profile if limited else free, _prior(cases)[0]), whole.spread)

    def errors(self, case: Case, solution: Solution) -> dict[str, float]:
        """Predicted / measured − 1 for each of its figures."""
        profile, spread, _ = solution
        if (figures := case.expected(profile, spread, self.exact(case, profile, spread), _SEARCH_REQUESTS)) is None:
            return {}
        ratios = np.clip(figures / list(case.figures.values()), 1e-6, 1e6)
        return dict(zip(case.figures, (ratios - 1).tolist(), strict=True))

    def exact(self, case: Case, profile: Profile, spread: float) -> Replay:
        """A run with these very costs."""
        if case not in self._latest or self._latest[case][0] != (profile, spread):
            self._latest[case] = (profile, spread), case.replay(profile, spread)
        return self._latest[case][1]

    def replay(self, case: Case, profile: Profile, spread: float) -> Replay:
        key = case, profile.batched_tokens, spread
        free = self._replays.get((*key, UNLIMITED, UNLIMITED))
        if free and not _binds(profile, free):
            return free
        if (limited := (*key, profile.max_seqs, profile.kv_tokens)) not in self._replays:
            self._replays[limited] = case.replay(profile, spread)
        return self._replays[limited]

    def _with_options(self, cases: Sequence[Case], start: Solution, spreads: Sequence[float]) -> Solution:
        profiles = [structs.replace(start.profile, batched_tokens=tokens) for tokens in _BATCHED_TOKENS]
        best = _best(self._solve(cases, profile, start.spread) for profile in profiles)
        others = [self._solve(cases, best.profile, other) for other in spreads if other != start.spread]
        return min([best, *others], key=lambda found: found.cost + _EVIDENCE * (found.spread == _SPREADS[-1]))

    def _with_limit(self, cases: Sequence[Case], free: Solution, shown: tuple[Limit, int] | None) -> Solution:
        def solve(limit: Limit, value: int) -> Solution:
            changes: dict[str, Any] = {limit: value}
            return self._solve(cases, structs.replace(free.profile, **changes), free.spread)

        if shown and shown[0] == "max_seqs":
            return solve(*shown)
        highest = max(_most_in_flight(case, self.replay(case, free.profile, free.spread)) for case in cases)
        lowest = min(highest, max(_surely_ran(case) for case in cases))
        found = _search(lambda value: solve("max_seqs", value), lowest, highest)
        tokens = max(self.replay(case, found.profile, found.spread).log.kv_tokens.max() for case in cases)
        by_memory = _search(lambda value: solve("kv_tokens", value), round(0.8 * tokens), round(1.1 * tokens))
        # People set a round number of sequences; the KV cache ends where it ends.
        is_round = found.profile.max_seqs <= 16 or found.profile.max_seqs % 16 == 0
        return by_memory if shown or by_memory.cost < found.cost + (-1 if is_round else 1) * _EVIDENCE else found

    def _settle(self, cases: Sequence[Case], solution: Solution) -> Solution:
        """Simulate again with the costs found, until the schedule and the costs agree."""
        tried = [solution._replace(cost=math.inf)]
        for _ in range(_ROUNDS):
            profile, spread = solution.profile, solution.spread
            replays = [self.exact(case, profile, spread) for case in cases]
            means = (
                case.expected(profile, spread, run, _FINAL_REQUESTS) for case, run in zip(cases, replays, strict=True)
            )
            if len(expected := [figures for figures in means if figures is not None]) < len(cases):
                break
            misfit = _misfit(cases, replays, profile, _figures(cases, replays, profile) / np.concatenate(expected))
            tried.append(solution._replace(cost=float(np.sum(misfit(_costs(profile)) ** 2))))
            solution = self._minimize(misfit, solution)
            if tried[-1].cost < solution.cost + 1:
                return solution if all(case.closed for case in cases) else _best(tried)
            if not all(case.closed for case in cases):  # near saturation a whole step would overshoot
                solution = solution._replace(
                    profile=_with_costs(profile, (_costs(profile) + _costs(solution.profile)) / 2)
                )
        return _best(tried)

    def _solve(self, cases: Sequence[Case], profile: Profile, spread: float) -> Solution:
        replays, start = [self.replay(case, profile, spread) for case in cases], Solution(profile, spread, math.inf)
        if not all(replay.complete for replay in replays):
            return start
        for case, replay in zip(cases, replays, strict=True):
            if (case, spread) not in self._luck:
                if (expected := case.expected(profile, spread, replay, _SEARCH_REQUESTS)) is None:
                    return start
                self._luck[case, spread] = _figures([case], [replay], profile) / expected
        luck = np.concatenate([self._luck[case, spread] for case in cases])
        return self._minimize(_misfit(cases, replays, profile, luck), start)

    def _minimize(self, misfit: Callable[[Floats], Floats], start: Solution) -> Solution:
        found = self._least_squares(misfit, _costs(start.profile), ftol=1e-3, max_nfev=30)
        return Solution(_with_costs(start.profile, found.x), start.spread, 2 * found.cost)


def shown_limit(cases: Sequence[Case]) -> tuple[Limit, int] | None:
    """What the server's own telemetry says held requests back, and how many ran then."""
    running = max(int(case.point.server.get("peak_running") or 0) for case in cases)
    for case in cases:
        server = case.point.server
        if server.get("preemptions") or (server.get("peak_kv_usage") or 0) > 0.95:
            return "kv_tokens", running
    for case in cases:
        in_flight = case.load.level if case.closed else case.point.figure("peak_concurrency")
        if case.point.server.get("peak_waiting") and 0 < running < (in_flight or 0):
            return "max_seqs", running
    return None


def _surely_ran(case: Case) -> int:
    """At least this many sequences ran at once: by telemetry, or by Little's law with a margin."""
    tokens_per_s, tpot_ms = case.point.figure("output_tps") or 0, case.point.figure("tpot_ms.mean") or 0
    return max(1, int(case.point.server.get("peak_running") or 0), int(0.9 * tokens_per_s * tpot_ms / 1000))


def _most_in_flight(case: Case, free: Replay) -> int:
    return int(max(free.log.running.max(), case.point.figure("peak_concurrency") or 0))


def _binds(profile: Profile, free: Replay) -> bool:
    """Whether the profile's limits would change a run that was simulated without any."""
    return bool(free.log.running.max() > profile.max_seqs or free.log.kv_tokens.max() > profile.kv_tokens)


def _best(solutions: Iterable[Solution]) -> Solution:
    return min(solutions, key=lambda solution: solution.cost)


def _search(solve: Callable[[int], Solution], low: int, high: int) -> Solution:
    """A grid of five, narrowed around its best, down to whole numbers or 1%."""
    tried: dict[int, Solution] = {}
    for _ in range(_ZOOMS):
        grid = sorted({max(1, round(value)) for value in np.geomspace(max(1, low), max(1, high), 5)})
        tried |= {value: solve(value) for value in grid if value not in tried}
        if high - low <= max(2, 0.04 * low):
            break
        ordered = sorted(tried)
        place = ordered.index(min(ordered, key=lambda value: tried[value].cost))
        low, high = ordered[max(0, place - 1)], ordered[min(len(ordered) - 1, place + 1)]
    return _best(tried.values())


def _prior(cases: Sequence[Case]) -> tuple[Floats, Floats]:
    step_ms = min(case.step_ms for case in cases)
    priors = [*((share * step_ms, width) for share, width in _PRIORS.values()), _EXPONENT_PRIOR, _ATTENTION_PRIOR]
    centres, widths = np.array(priors).T
    return np.log(centres), widths


def _costs(profile: Profile) -> Floats:
    times = [getattr(profile, name) for name in _PRIORS]
    return np.log([*times, profile.batch_exponent, profile.attention_ms / profile.prefill_ms])


def _with_costs(profile: Profile, logarithms: Floats) -> Profile:
    *times, exponent, attention = np.exp(np.clip(logarithms, -30, math.log(MAX_MS) - 1)).tolist()
    costs = dict(zip(_PRIORS, times, strict=True))
    return structs.replace(
        profile, **costs, batch_exponent=min(exponent, 2), attention_ms=min(attention, 1) * costs["prefill_ms"]
    )


def _figures(cases: Sequence[Case], replays: Sequence[Replay], profile: Profile) -> Floats:
    pairs = zip(cases, replays, strict=True)
    return np.maximum([value for case, replay in pairs for value in replay.figures(profile, list(case.figures))], 1e-9)


def _misfit(
    cases: Sequence[Case], replays: Sequence[Replay], profile: Profile, luck: Floats
) -> Callable[[Floats], Floats]:
    """`luck` is how far these runs' figures lie from those of an average run."""
    centres, widths = _prior(cases)
    measured = np.array([value for case in cases for value in case.figures.values()]) * luck
    slower = np.array([1 if "_ms" in key else -1 for case in cases for key in case.figures])
    tolerances = slower * np.concatenate([case.tolerances for case in cases])

    def residuals(logarithms: Floats) -> Floats:
        misses = np.log(_figures(cases, replays, _with_costs(profile, logarithms)) / measured) / tolerances
        # A stall can make a measurement far slower than the server is, but nothing makes it far faster.
        softened = np.where(misses > 0, misses, -_OUTLIER * np.sqrt(np.log1p((misses / _OUTLIER) ** 2)))
        return np.concatenate([softened, (logarithms - centres) / widths])

    return residuals
