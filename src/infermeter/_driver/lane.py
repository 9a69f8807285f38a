"""The fast lane: reads that are exactly one HTTP chunk with one plain event.

Such a read leaves the HTTP parser and the event splitter as they were, so it can skip both. Any other read closes the
stream's lane and goes the general way, which opens it again when it can.
"""

import re
import socket
from array import array

from infermeter._driver.clock import LANE_READ_SIZE, READ_SIZE, TIMESPEC, Ancillary, KernelClock
from infermeter._driver.poller import READ, Events
from infermeter._protocols.plain import Shape

_CLOSING = b"\n\n\r\n"
# By a read's length: how it starts if it is one whole chunk.
_OPENINGS = {len(b"%x" % size) + size + 4: b"%x\r\ndata: " % size for size in range(16, LANE_READ_SIZE - 8)}
_needs_decoding = re.compile(rb"[^ !#-\[\]-~]").search  # all but printable ASCII that stands for itself in JSON
_RELEARN_EVERY = 8

Begun = tuple[bytes, Ancillary]
Other = tuple[int, int, Begun | None]  # a socket, its event, and what has been read from it already


class Lane:
    """Appends to the reader's own times; the reader learns of them when the lane closes.

    Most servers change nothing but the text from one event to the next. `before` and `after` are the bytes around it in
    an event that has been decoded, so a read that has them too needs no decoding.
    """

    __slots__ = (
        "after",
        "before",
        "characters",
        "chunk_us",
        "opened_at",
        "receive",
        "sent_ns",
        "shape",
        "start",
        "stop",
    )

    def __init__(self, sock: socket.socket, shape: Shape, chunk_us: "array[int]", sent_ns: int) -> None:
        self.receive, self.shape = sock.recvmsg, shape
        self.chunk_us, self.sent_ns, self.opened_at = chunk_us, sent_ns, len(chunk_us)
        self.characters = self.start = self.stop = 0
        self.before = self.after = b""

    @property
    def chunks(self) -> int:
        return len(self.chunk_us) - self.opened_at

    @property
    def last_ns(self) -> int:
        return self.sent_ns + 1000 * self.chunk_us[-1]

    def decode(self, data: bytes, opening: bytes) -> str:
        """The text of a read that is one plain event; raises ValueError for any other."""
        if not (data.startswith(opening) and data.endswith(_CLOSING)):
            raise ValueError
        rest = data[len(opening) :]
        text = self.shape.text(self.shape.decode(rest[:-2]).choices[0])
        if (not self.stop or len(self.chunk_us) % _RELEARN_EVERY == 0) and b"\\" not in rest:
            before, _, after = rest.partition(quoted := f'"{text}"'.encode())
            if rest.find(quoted, len(before) + 1) < 0:  # else it is not certain which of them is the text
                self.before, self.after = before + b'"', b'"' + after
                self.start, self.stop = len(opening) + len(self.before), -len(self.after)
        return text

    def take_several(self, data: bytes, at_ns: int) -> int:
        """Take a read of several such chunks, all or none. This is cheap, so that a loop that fell behind recovers."""
        *chunks, rest = data.split(_CLOSING)
        if rest or len(chunks) < 2 or len(data) >= READ_SIZE:
            return 0
        characters = 0
        try:
            for chunk in chunks:
                chunk += _CLOSING
                opening, text = _OPENINGS[len(chunk)], chunk[self.start : self.stop]
                known = text and chunk == opening + self.before + text + self.after and not _needs_decoding(text)
                characters += len(text if known else self.decode(chunk, opening))
        except (LookupError, ValueError):
            return 0
        self.characters += characters
        self.chunk_us.extend([(at_ns - self.sent_ns) // 1000] * len(chunks))
        return len(chunks)


def read_lanes(news: Events, lanes: dict[int, Lane], clock: KernelClock) -> list[Other]:
    """Return the news that needs the general way."""
    others: list[Other] = []
    offset, low, high = clock.offset_ns, clock.low_ns, clock.high_ns
    for fd, event in news:
        lane, read = lanes.get(fd), None
        if lane is not None and event == READ:
            try:
                read = lane.receive(LANE_READ_SIZE, 32)
                data = read[0]
                seconds, nanoseconds = TIMESPEC(read[1][0][2])
                at_ns = seconds * 1_000_000_000 + nanoseconds - offset
                if low < at_ns < high:
                    opening, text = _OPENINGS[len(data)], data[lane.start : lane.stop]
                    if text and data == opening + lane.before + text + lane.after and not _needs_decoding(text):
                        lane.characters += len(text)
                    else:
                        lane.characters += len(lane.decode(data, opening))
                    lane.chunk_us.append((at_ns - lane.sent_ns) // 1000)
                    continue
            except (LookupError, ValueError, OSError):
                pass
        others.append((fd, event, read and read[:2]))
    return others
