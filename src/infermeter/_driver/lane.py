"""The fast lane: reads that are exactly one HTTP chunk with one plain event, taken without a Python call.

Such a read leaves the HTTP parser and the event splitter as they were, so it can skip both. Any other read closes the
stream's lane and goes the general way, which opens it again when it can.
"""

import socket
from array import array

from infermeter._driver.clock import LANE_READ_SIZE, TIMESPEC, Ancillary, KernelClock
from infermeter._driver.poller import Events
from infermeter._protocols.plain import Shape

_CLOSING = b"\n\n\r\n"
# By a read's length: how it starts if it is one whole chunk.
_OPENINGS = {len(b"%x" % size) + size + 4: b"%x\r\ndata: " % size for size in range(16, LANE_READ_SIZE - 8)}

Begun = tuple[bytes, Ancillary]
Other = tuple[int, int, Begun | None]  # a socket, its event, and what has been read from it already


class Lane:
    __slots__ = ("characters", "decode", "receive", "text", "times_ns")

    def __init__(self, sock: socket.socket, shape: Shape) -> None:
        self.receive = sock.recvmsg
        self.decode, self.text = shape
        self.times_ns = array("q")
        self.characters = 0


def read_lanes(news: Events, lanes: dict[int, Lane], clock: KernelClock) -> list[Other]:
    """Return the news that needs the general way."""
    others: list[Other] = []
    offset, low, high = clock.offset_ns, clock.low_ns, clock.high_ns
    for fd, event in news:
        lane, read = lanes.get(fd), None
        if lane is not None:
            try:
                read = lane.receive(LANE_READ_SIZE, 32)
                data = read[0]
                opening = _OPENINGS[len(data)]
                seconds, nanoseconds = TIMESPEC(read[1][0][2])
                at_ns = seconds * 1_000_000_000 + nanoseconds - offset
                if low < at_ns < high and data.startswith(opening) and data.endswith(_CLOSING):
                    lane.characters += len(lane.text(lane.decode(data[len(opening) : -4]).choices[0]))
                    lane.times_ns.append(at_ns)
                    continue
            except (LookupError, ValueError, OSError):
                pass
        others.append((fd, event, read and read[:2]))
    return others
