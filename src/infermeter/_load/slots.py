"""The places that --max-in-flight allows."""

from collections import deque
from typing import Protocol


class Slots(Protocol):
    def acquire(self) -> float | None:
        """Take a free place and say since when it has been free; None if all are taken."""

    def release(self, at: float) -> None: ...


class OwnSlots:
    """Places that no other process shares."""

    def __init__(self, count: int) -> None:
        self._unused = count
        self._free_since: deque[float] = deque()

    def acquire(self) -> float | None:
        if self._unused:
            self._unused -= 1
            return 0.0
        return self._free_since.popleft() if self._free_since else None

    def release(self, at: float) -> None:
        self._free_since.append(at)
