"""--max-in-flight across processes: each free place is one entry in a pipe that all workers share."""

import os
import struct

_SINCE = struct.Struct("d")
MAX_SLOTS = 1024  # what even a small pipe holds


class SharedSlots:
    def __init__(self, read_fd: int, write_fd: int) -> None:
        self._read_fd, self._write_fd = read_fd, write_fd

    def acquire(self) -> float | None:
        try:
            return float(_SINCE.unpack(os.read(self._read_fd, _SINCE.size))[0])
        except BlockingIOError:
            return None

    def release(self, at: float) -> None:
        os.write(self._write_fd, _SINCE.pack(at))

    def reset(self, count: int) -> None:
        while self.acquire() is not None:
            pass
        for _ in range(count):
            self.release(0.0)
