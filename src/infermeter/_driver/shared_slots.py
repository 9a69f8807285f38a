"""--max-in-flight across processes: each free place is one entry in a pipe that all workers share."""

import contextlib
import os
import struct
import sys
from typing import NamedTuple, Self

_SINCE = struct.Struct("d")
_SMALL_PIPE, _LARGE_PIPE = 1 << 14, 1 << 20  # in bytes: what any pipe holds, and the most that Linux grants to anyone


class SharedSlots(NamedTuple):
    read_fd: int
    write_fd: int
    capacity: int

    @classmethod
    def open(cls) -> Self:
        read_fd, write_fd = os.pipe()
        os.set_blocking(read_fd, False)
        size = _SMALL_PIPE
        if sys.platform == "linux":
            import fcntl

            with contextlib.suppress(PermissionError):
                size = fcntl.fcntl(write_fd, fcntl.F_SETPIPE_SZ, _LARGE_PIPE)
        return cls(read_fd, write_fd, size // 2 // _SINCE.size)  # a page that is partly read still takes its whole room

    def acquire(self) -> float | None:
        try:
            return float(_SINCE.unpack(os.read(self.read_fd, _SINCE.size))[0])
        except BlockingIOError:
            return None

    def release(self, at: float) -> None:
        os.write(self.write_fd, _SINCE.pack(at))

    def reset(self, count: int) -> None:
        while self.acquire() is not None:
            pass
        for _ in range(count):
            self.release(0.0)
