"""Random values as pure functions of a request's number."""

from array import array

import numpy as np

from infermeter._model.lengths import Lengths
from infermeter._workloads.words import derive

_PERIOD = 4096
_BLOCKS = np.log2(np.arange(_PERIOD).clip(16)) // 1  # the block of each place: 32 places, 32 more, 64, 128, ...
# Steps that stay evenly spread, alone and against each other: the golden ratio and square roots of primes.
_STEPS = {"input": 0.6180339887498949, "output": 2**0.5, "think": 3**0.5, "give_up": 7**0.5}


class Draws:
    """Quantiles that cover 0 to 1 evenly, so that even a short run has the distribution asked for.

    They are shuffled in blocks that double in size: long requests must be able to bunch up, or queues are too short.
    """

    def __init__(self, seed: int, purpose: str) -> None:
        rng = np.random.default_rng(derive(seed, purpose))
        self._start, self._step = rng.random(), _STEPS[purpose]
        self._order = array("q", np.argsort(_BLOCKS + rng.random(_PERIOD)).astype(np.int64).tobytes())

    def quantile(self, number: int) -> float:
        place = number % _PERIOD
        return (self._start + self._step * (number - place + self._order[place])) % 1

    def length(self, lengths: Lengths, number: int) -> int:
        return lengths.at(self.quantile(number))

    def between(self, ends: tuple[float, float] | None, number: int) -> float | None:
        return ends and ends[0] + (ends[1] - ends[0]) * self.quantile(number)
