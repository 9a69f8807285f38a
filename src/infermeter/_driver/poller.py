"""Waits for sockets: epoll on Linux, the standard selector elsewhere."""

import select
import selectors
import time

READ, WRITE = 1, 4  # epoll's values
ARRIVALS = READ | 0x2000 | 1 << 31  # edge-triggered, with hang-ups: half the cost, for a reader that drains the socket
Events = list[tuple[int, int]]


class Epoll:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self.register, self.modify, self.unregister = self._epoll.register, self._epoll.modify, self._epoll.unregister
        self.close = self._epoll.close

    def poll(self, timeout_s: float) -> Events:
        # epoll's own timeout rounds up to a millisecond; select on its descriptor keeps microseconds.
        if 0 < timeout_s < 0.001:
            return self._epoll.poll(0) if select.select([self._epoll], [], [], timeout_s)[0] else []
        return self._epoll.poll(timeout_s)


class Selector:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self.unregister, self.close = self._selector.unregister, self._selector.close

    def register(self, fd: int, wanted: int) -> None:
        self._selector.register(fd, _selector_mask(wanted))

    def modify(self, fd: int, wanted: int) -> None:
        self._selector.modify(fd, _selector_mask(wanted))

    def poll(self, timeout_s: float) -> Events:
        if not self._selector.get_map():  # Windows cannot wait on nothing
            time.sleep(timeout_s)
            return []
        return [
            (key.fd, (READ if mask & selectors.EVENT_READ else 0) | (WRITE if mask & selectors.EVENT_WRITE else 0))
            for key, mask in self._selector.select(timeout_s)
        ]


def _selector_mask(wanted: int) -> int:
    return (selectors.EVENT_READ if wanted & READ else 0) | (selectors.EVENT_WRITE if wanted & WRITE else 0)
