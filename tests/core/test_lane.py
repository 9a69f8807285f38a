"""The fast lane takes only what the general reader would count as one chunk of the same text."""

import socket
import sys
import time
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from infermeter._driver import lane as lanes
from infermeter._driver.clock import KernelClock, portable, receive_stamped
from infermeter._driver.lane import Lane
from infermeter._driver.poller import READ, WRITE
from infermeter._protocols.plain import plain_shape
from tests.mock import DONE, delta, event, wait_until

EVER = (0, 0, 2**62)
READERS = [
    pytest.param(lanes.read_lanes_in_python, id="python"),
    pytest.param(lanes.read_lanes, id="compiled", marks=pytest.mark.skipif(not lanes.COMPILED, reason="not built")),
]
pytestmark = pytest.mark.skipif(portable(), reason="lanes need the kernel's stamps")
TEXTS = st.one_of(
    st.sampled_from(["a", "index", ": ", ", ", '"', "\n", "中", "\x7f", "x" * 5000]), st.text(min_size=1, max_size=9)
)
RAW = delta(content="TEXT")
NOT_PLAIN = st.sampled_from(
    [
        DONE,
        delta(content=""),
        delta("stop", content="a"),
        delta(content="a") * 2,
        delta(content="a")[:-1],
        delta(reasoning="a"),
        event(choices=[{"delta": {"content": "a"}}], error="boom"),
        RAW.replace(b"TEXT", b'a", "tool_calls": [{}], "x": "'),
        RAW.replace(b"TEXT", b"a\n\ndata: b"),
        RAW.replace(b"TEXT", b"a\\"),
    ]
)


def framed(body, size=b"%x"):
    return size % len(body) + b"\r\n%b\r\n" % body


class CountingLane(Lane):
    decoded = 0

    def decode(self, data):
        self.decoded += 1
        return super().decode(data)


@pytest.fixture(scope="module")
def wire():
    """Both ends of a connection whose reads are stamped."""
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as sock,
        server.accept()[0] as peer,
    ):
        KernelClock().enable(sock)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        wait_until(lambda: peer.send(b"x") and receive_stamped(sock)[1])  # the kernel turns stamps on lazily
        yield sock, peer


def offer(read_lanes, wire, lane, data, event=READ, stamps=EVER):
    sock, peer = wire
    peer.sendall(data)
    sock.recv(len(data), socket.MSG_PEEK | socket.MSG_WAITALL)
    return read_lanes([(sock.fileno(), event)], {sock.fileno(): lane}, *stamps)


def open_lane(sock):
    return CountingLane(sock, plain_shape(RAW[6:]), array("q"), 0)


@pytest.mark.parametrize("read_lanes", READERS)
@given(st.lists(st.one_of(TEXTS, TEXTS, NOT_PLAIN), max_size=30), st.sampled_from([b"%x", b"%X", b"%06x"]))
def test_plain_events_are_taken_and_all_others_handed_on(read_lanes, wire, items, size):
    lane = open_lane(wire[0])
    for item in ["first", *items]:
        data = framed(delta(content=item) if isinstance(item, str) else item, size)
        characters, chunks, before_us = lane.characters, lane.chunks, time.time_ns() // 1000
        others = offer(read_lanes, wire, lane, data)
        if isinstance(item, str):
            assert (others, lane.characters - characters, lane.chunks - chunks) == ([], len(item), 1)
            assert before_us <= lane.chunk_us[-1] <= time.time_ns() // 1000
        else:
            assert (others[0][2][0], lane.characters, lane.chunks) == (data, characters, chunks)


@given(st.data())
def test_both_readers_agree_on_damaged_chunks(wire, data):
    chunk = bytearray(framed(delta(content="token")))
    start = data.draw(st.integers(0, len(chunk)))
    chunk[start : start + data.draw(st.integers(0, 2))] = data.draw(st.binary(max_size=2))
    seen = []
    for read_lanes in (lanes.read_lanes_in_python, lanes.read_lanes):
        offer(read_lanes, wire, lane := open_lane(wire[0]), framed(delta(content="first")))
        others = offer(read_lanes, wire, lane, chunk)
        seen.append(([read[0] for _, _, read in others], lane.characters, lane.chunks))
    assert seen[0] == seen[1]


@pytest.mark.parametrize("read_lanes", READERS)
def test_other_news_and_doubtful_stamps_go_the_general_way(read_lanes, wire):
    lane, data, fd = open_lane(wire[0]), framed(RAW), wire[0].fileno()
    assert offer(read_lanes, wire, lane, data, event=READ | WRITE) == [(fd, READ | WRITE, None)]
    assert read_lanes([(fd, READ)], {}, *EVER) == [(fd, READ, None)]
    ((_, _, (read, wall_ns)),) = read_lanes([(fd, READ)], {fd: lane}, 0, 0, 1)
    assert (read, lane.chunks) == (data, 0) and 0 < wall_ns <= time.time_ns()


@pytest.mark.skipif(not lanes.COMPILED, reason="not built")
@pytest.mark.parametrize("ending", [b"\n\n", b"\r\n\r\n"])
def test_the_compiled_reader_decodes_only_what_it_does_not_recognise(wire, ending):
    lane = open_lane(wire[0])
    for text in ("first", "a", "much longer " * 30, "中", "b"):
        assert offer(lanes.read_lanes, wire, lane, framed(delta(content=text)[:-2] + ending)) == []
    assert (lane.chunks, lane.decoded) == (5, 2)


@given(st.lists(TEXTS, min_size=2, max_size=6), st.one_of(st.none(), NOT_PLAIN))
def test_merged_chunks_are_taken_all_or_none(texts, other):
    lane = open_lane(None)
    bodies = [delta(content=text) for text in texts] + [other] * bool(other)
    taken = lane.take_several(b"".join(map(framed, bodies)), 5000)
    expected = [] if other else texts
    assert (taken, list(lane.chunk_us), lane.characters) == (len(expected), [5] * len(expected), len("".join(expected)))


@pytest.mark.skipif(not lanes.COMPILED, reason="not built")
def test_the_compiled_reader_leaks_nothing(wire):
    lane, reads = open_lane(wire[0]), [framed(body) for body in (delta(content="a"), delta(content="中"), DONE)]
    blocks, references = sys.getallocatedblocks(), sys.getrefcount(lane.chunk_us)
    for data in reads * 5000:
        offer(lanes.read_lanes, wire, lane, data)
    gained = sys.getrefcount(lane.chunk_us) - references
    assert (lane.chunks, gained) == (10_000, 0)
    assert sys.getallocatedblocks() - blocks < 2500
