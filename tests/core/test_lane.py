"""The fast lane takes only what the general reader would count as one chunk of the same text."""

import struct
from array import array
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from infermeter._driver.lane import Lane, read_lanes
from infermeter._driver.poller import READ
from infermeter._protocols.plain import plain_shape
from tests.mock import DONE, delta, event

CLOCK = SimpleNamespace(offset_ns=0, low_ns=0, high_ns=10**12)
TEXTS = st.one_of(
    st.sampled_from(["a", "index", ": ", ", ", '"', "\n", "中", "x" * 190]), st.text(min_size=1, max_size=9)
)
RAW = delta(content="TEXT")
NOT_PLAIN = st.sampled_from(
    [
        DONE,
        delta(content=""),
        delta("stop", content="a"),
        delta(content="a") * 2,
        delta(content="a")[:-1],
        delta(content="x" * 500),
        delta(reasoning="a"),
        event(choices=[{"delta": {"content": "a"}}], error="boom"),
        RAW.replace(b"TEXT", b'a", "tool_calls": [{}], "x": "'),
        RAW.replace(b"TEXT", b"a\n\ndata: b"),
        RAW.replace(b"TEXT", b"a\\"),
    ]
)


@given(st.lists(st.one_of(TEXTS, TEXTS, NOT_PLAIN), max_size=30))
def test_plain_events_are_taken_and_all_others_handed_on(items):
    reads = []
    sock = SimpleNamespace(
        recvmsg=lambda size, _: (reads[-1][:size], [(0, 0, struct.pack("@ll", len(reads), 0))], 0, 0)
    )
    lane = Lane(sock, plain_shape(RAW[6:]), array("q"), 0)
    for item in ["first", *items]:
        body = delta(content=item) if isinstance(item, str) else item
        reads.append(b"%x\r\n%b\r\n" % (len(body), body))
        characters, chunks = lane.characters, len(lane.chunk_us)
        others = read_lanes([(3, READ)], {3: lane}, CLOCK)
        if isinstance(item, str):
            assert (others, lane.characters - characters, lane.chunk_us[-1]) == ([], len(item), len(reads) * 10**6)
        else:
            assert (reads[-1].startswith(others[0][2][0]), len(lane.chunk_us)) == (True, chunks)
    assert lane.before.endswith(b'"content": "')


@given(st.lists(TEXTS, min_size=2, max_size=6), st.one_of(st.none(), NOT_PLAIN))
def test_merged_chunks_are_taken_all_or_none(texts, other):
    lane = Lane(SimpleNamespace(recvmsg=None), plain_shape(RAW[6:]), array("q"), 0)
    bodies = [delta(content=text) for text in texts] + [other] * bool(other)
    taken = lane.take_several(b"".join(b"%x\r\n%b\r\n" % (len(body), body) for body in bodies), 5000)
    expected = [] if other else texts
    assert (taken, list(lane.chunk_us), lane.characters) == (len(expected), [5] * len(expected), len("".join(expected)))
