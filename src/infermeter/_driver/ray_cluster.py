"""Workers as Ray actors. Each actor only relays to a worker process on its host, so the hot path is the same."""

import contextlib
import itertools
import logging
import os
import threading
from queue import Empty, SimpleQueue
from time import perf_counter_ns
from typing import Any

from infermeter._driver.links import Deliver, LocalLink, Lost
from infermeter._driver.messages import Order, Report
from infermeter._model.errors import MeasurementError, import_extra
from infermeter._model.secrets import public_url

_START_LIMIT_S = 120
_ANSWER_LIMIT_S = 15
_PINGS = 12


class Relay:
    """Runs on the cluster. Its worker ends when the actor does, and Ray ends the actor when the parent goes."""

    def __init__(self) -> None:
        self._reports: SimpleQueue[Report | Lost] = SimpleQueue()
        self._link = LocalLink(self._reports.put, ())

    def send(self, order: Order) -> None:
        self._link.send(order)

    def receive(self) -> list[Report | Lost]:
        reports = []
        with contextlib.suppress(Empty):
            reports.append(self._reports.get(timeout=1))
            while True:
                reports.append(self._reports.get_nowait())
        return reports

    def clock_ns(self) -> int:
        return perf_counter_ns()


class Cluster:
    """Deals workers out to the nodes in turn."""

    def __init__(self, address: str) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        self.ray: Any = import_extra("ray", "ray", "--ray")
        self._address = address
        self._nodes: list[dict[str, Any]] = []

    @property
    def nodes(self) -> list[dict[str, Any]]:
        """Those that offer CPUs; connects on first use."""
        if not self._nodes:
            try:
                self.ray.init(self._address, log_to_driver=False, logging_level=logging.ERROR)
            except (OSError, ValueError, RuntimeError, ImportError, self.ray.exceptions.RayError) as error:
                raise MeasurementError(
                    f"Cannot join the Ray cluster at {public_url(self._address)}: {_last_line(error)} "
                    "Run infermeter on one of its nodes, and give --ray the address that `ray start --head` printed."
                ) from None
            self._nodes = [node for node in self.ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
            self._turns = itertools.cycle(self._nodes)
        if not self._nodes:
            raise MeasurementError("The Ray cluster has no node with a CPU. Start one with `ray start --address ...`.")
        return self._nodes

    @property
    def cores(self) -> int:
        return int(sum(node["Resources"]["CPU"] for node in self.nodes))

    def link(self, deliver: Deliver) -> "RayLink":
        assert self.nodes
        return RayLink(self.ray, next(self._turns), deliver)

    def close(self) -> None:
        if self._nodes:
            self.ray.shutdown()


class RayLink:
    def __init__(self, ray: Any, node: dict[str, Any], deliver: Deliver) -> None:
        self._ray, self._closed = ray, False
        self.host: str | None = node["NodeManagerAddress"]
        place = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        self._actor = ray.remote(Relay).options(num_cpus=0, max_concurrency=3, scheduling_strategy=place).remote()
        self._last_order: Any = None
        self._listener = threading.Thread(target=self._listen, args=(deliver,), daemon=True)
        self._listener.start()

    def send(self, order: Order) -> None:
        # A threaded actor may run two calls in either order, so each waits for the one before.
        if self._last_order:
            self._ray.wait([self._last_order], timeout=1)
        self._last_order = self._actor.send.remote(order)

    def clock_offset_ns(self) -> tuple[int, int]:
        """From the quickest of several round trips, as NTP does."""
        trips = []
        try:
            for _ in range(_PINGS):
                before = perf_counter_ns()
                theirs = self._ray.get(self._actor.clock_ns.remote(), timeout=_ANSWER_LIMIT_S)
                trips.append(((perf_counter_ns() - before) // 2, theirs - before))
        except self._ray.exceptions.RayError as error:
            raise MeasurementError(f"The worker on {self.host} is gone: {_last_line(error)}") from None
        half_trip, ahead = min(trips)
        return ahead - half_trip, half_trip

    def close(self) -> None:
        self._closed = True
        self._ray.kill(self._actor)
        self._listener.join(2)

    def _listen(self, deliver: Deliver) -> None:
        limit_s = _START_LIMIT_S
        try:
            while not self._closed:
                for report in self._ray.get(self._actor.receive.remote(), timeout=limit_s):
                    deliver(report)
                limit_s = _ANSWER_LIMIT_S
        except self._ray.exceptions.RayError as error:
            hint = " Is the same infermeter installed on every node?" if limit_s == _START_LIMIT_S else ""
            deliver(Lost(f"its host or its Ray actor was lost ({_last_line(error)}){hint}"))


def _last_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1][:300]
