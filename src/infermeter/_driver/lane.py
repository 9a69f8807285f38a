"""The fast lane: reads that are exactly one HTTP chunk with one plain event.

Such a read leaves the HTTP parser and the event splitter as they were, so it can skip both. Any other read closes the
stream's lane and goes the general way, which opens it again when it can.
"""

import contextlib
import re
import socket
from array import array

from infermeter._driver.clock import READ_SIZE, Stamped, receive_stamped
from infermeter._driver.poller import READ, Events
from infermeter._protocols.plain import Shape

_CHUNK = re.compile(rb"([0-9a-fA-F]{1,7})(\r\ndata: ([^\r\n]+)(?:\n\n|\r\n\r\n)\r\n)")
_RELEARN_EVERY = 8

Other = tuple[int, int, Stamped | None]  # a socket, its event, and what has been read from it already


class Lane:
    """Appends to the reader's own times; the reader learns of them when the lane closes.

    Most servers change nothing but the text from one event to the next. `before` and `after` are the bytes around it in
    an event that has been decoded, so the compiled `read_lanes` need not decode a read that has them too.
    """

    __slots__ = ("after", "before", "characters", "chunk_us", "opened_at", "sent_ns", "shape", "sock")

    def __init__(self, sock: socket.socket, shape: Shape, chunk_us: "array[int]", sent_ns: int) -> None:
        self.sock, self.shape = sock, shape
        self.chunk_us, self.sent_ns, self.opened_at = chunk_us, sent_ns, len(chunk_us)
        self.characters = 0
        self.before = self.after = b""

    @property
    def chunks(self) -> int:
        return len(self.chunk_us) - self.opened_at

    @property
    def last_ns(self) -> int:
        return self.sent_ns + 1000 * self.chunk_us[-1]

    def decode(self, data: bytes) -> int:
        """The characters of text in a read that is one plain event; 0 for any other read."""
        if not ((chunk := _CHUNK.fullmatch(data)) and (text := self._text(chunk))):
            return 0
        if not self.before or len(self.chunk_us) % _RELEARN_EVERY == 0:
            framed, quoted = chunk[2], f'"{text}"'.encode()
            before, _, after = framed.partition(quoted)
            if b"\\" not in framed and framed.find(quoted, len(before) + 1) < 0:  # else the text's place is uncertain
                self.before, self.after = before + b'"', b'"' + after
        return len(text)

    def take_several(self, data: bytes, at_ns: int) -> int:
        """Take a read of several such chunks, all or none. This is cheap, so that a loop that fell behind recovers."""
        chunks = list(_CHUNK.finditer(data))
        if len(chunks) < 2 or len(data) >= READ_SIZE or sum(len(chunk[0]) for chunk in chunks) < len(data):
            return 0
        if not all(texts := [self._text(chunk) for chunk in chunks]):
            return 0
        self.characters += sum(map(len, texts))
        self.chunk_us.extend([(at_ns - self.sent_ns) // 1000] * len(chunks))
        return len(chunks)

    def _text(self, chunk: re.Match[bytes]) -> str:
        try:
            text = self.shape.text(self.shape.decode(chunk[3]).choices[0])
        except (ValueError, RecursionError):
            return ""
        return text if int(chunk[1], 16) == len(chunk[2]) - 4 else ""


def read_lanes_in_python(news: Events, lanes: dict[int, Lane], offset: int, low: int, high: int, /) -> list[Other]:
    """Return the news that needs the general way. A stamp less `offset` must lie between `low` and `high`."""
    others: list[Other] = []
    for fd, event in news:
        read = None
        if event == READ and (lane := lanes.get(fd)):
            try:
                data, wall_ns = read = receive_stamped(lane.sock)
            except OSError:  # the general way's read tells what it means
                data, wall_ns = b"", 0
            if wall_ns and low < wall_ns - offset < high and (characters := lane.decode(data)):
                lane.characters += characters
                lane.chunk_us.append((wall_ns - offset - lane.sent_ns) // 1000)
                continue
        others.append((fd, event, read))
    return others


read_lanes = read_lanes_in_python
with contextlib.suppress(ImportError):  # installed without a C compiler
    from infermeter._driver import lane_compiled

    read_lanes = lane_compiled.read_lanes
COMPILED = read_lanes is not read_lanes_in_python
