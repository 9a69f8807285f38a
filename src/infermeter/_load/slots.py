"""The places that --max-in-flight allows."""

from collections import deque
from typing import Protocol


class Slots(Protocol):
    def acquire(self, ready_s: float) -> float | None:
        """Take a place for a request that is ready since then, and say since when it is free; None if none is."""

    def release(self, at: float) -> None: ...


class OwnSlots:
    """Places that no other process shares."""

    def __init__(self, count: int) -> None:
        self._unused = count
        self._free_since: deque[float] = deque()

    def acquire(self, ready_s: float) -> float | None:
        if self._unused:
            self._unused -= 1
            return 0.0
        return self._free_since.popleft() if self._free_since else None

    def release(self, at: float) -> None:
        self._free_since.append(at)
