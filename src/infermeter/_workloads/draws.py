"""Random values as pure functions of a request's number."""

import random

from infermeter._model.lengths import Lengths
from infermeter._workloads.words import derive

_BLOCK = 32
# Steps that stay evenly spread, alone and against each other: the golden ratio and square roots of primes.
_STEPS = {"input": 0.6180339887498949, "output": 2**0.5, "think": 3**0.5, "give_up": 7**0.5}


class Draws:
    """Quantiles that cover 0 to 1 evenly, shuffled in blocks: even a short run has the distribution asked for."""

    def __init__(self, seed: int, purpose: str) -> None:
        rng = random.Random(derive(seed, purpose))
        self._start, self._step = rng.random(), _STEPS[purpose]
        self._orders = [rng.sample(range(_BLOCK), _BLOCK) for _ in range(7)]

    def quantile(self, number: int) -> float:
        block, place = divmod(number, _BLOCK)
        return (self._start + self._step * (block * _BLOCK + self._orders[block % 7][place])) % 1

    def length(self, lengths: Lengths, number: int) -> int:
        return lengths.at(self.quantile(number))

    def between(self, ends: tuple[float, float] | None, number: int) -> float | None:
        return ends and ends[0] + (ends[1] - ends[0]) * self.quantile(number)
