"""What workers share."""

import os
import re
import sys
import threading
from pathlib import Path

import psutil
import pytest

import infermeter
from infermeter._driver.shared_slots import SharedSlots
from tests.mock import Mock, tokens


@pytest.mark.parametrize(
    ("load", "most"),
    [
        ({"concurrency": 5}, 5),
        ({"burst": 5}, 5),
        ({"rate": 500, "max_in_flight": 3}, 3),
        ({"rate": 100}, None),
    ],
)
def test_workers_send_the_same_requests_under_one_limit(tmp_path, load, most):
    def once_the_limit_is_reached(_):
        mock.wait_for_posts(most or 1)
        return tokens(first=0.05)

    sent, flags = [], {"model": "m", "no_probe": True, "warmup": 0, "requests": 15, "seed": 5, **load}
    for workers in (1, 3):
        with Mock(once_the_limit_is_reached) as mock:
            (point,) = infermeter.run(mock.url, workers=workers, out=tmp_path / str(workers), **flags).points
        assert (point.client["workers"], point.requests.ok) == (workers, 15)
        assert most is None or mock.peak_in_flight == point.metrics["peak_concurrency"] == most
        sent.append(sorted(post.body for post in mock.posts))
    assert sent[0] == sent[1]


def test_the_largest_pool_of_slots_never_blocks_a_release():
    slots = SharedSlots.open()
    os.set_blocking(slots.write_fd, False)  # so that a full pipe raises
    slots.reset(slots.capacity)
    for turn in range(5000):
        slots.acquire()
        slots.release(turn)
    assert sum(1 for _ in iter(slots.acquire, None)) == slots.capacity >= 1024
    os.close(slots.read_fd)
    os.close(slots.write_fd)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_nothing_holds_up_a_worker_that_shares_its_core_and_the_caller_keeps_its_priority(tmp_path, monkeypatch):
    def look(_):
        for child in psutil.Process().children():
            if "infermeter._driver.worker" in " ".join(child.cmdline()):
                tables.append(int(re.search(r"FDSize:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text())[1]))
        priorities.update(os.getpriority(os.PRIO_PROCESS, thread.native_id) for thread in gathering())
        return tokens()

    def gathering():
        return [thread for thread in threading.enumerate() if thread.name.startswith("gathering")]

    tables, priorities, own = [], set(), os.nice(0)
    monkeypatch.setattr("infermeter._driver.crew.usable_cores", lambda: 1)
    with Mock(look) as mock:
        infermeter.run(mock.url, model="m", no_probe=True, warmup=0, requests=1, out=tmp_path)
    assert min(tables) >= 1024 and (priorities, os.nice(0)) == ({min(19, own + 10)}, own)
