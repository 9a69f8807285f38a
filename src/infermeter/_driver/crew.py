"""The parent's side of a measurement: shares a job out among workers, starts them together and gathers the records."""

import os
import time
from queue import Empty, SimpleQueue
from time import perf_counter_ns
from typing import NamedTuple, Protocol

from infermeter._driver import messages
from infermeter._driver.limits import raise_open_files, usable_cores
from infermeter._driver.links import Link, LocalLink, Lost
from infermeter._driver.messages import Batch, Drain, Go, Job, Report, Stop
from infermeter._driver.ray_cluster import Cluster
from infermeter._driver.shared_slots import MAX_SLOTS, SharedSlots
from infermeter._load.pacer import Share
from infermeter._model.errors import MeasurementError
from infermeter._model.record import Record
from infermeter._model.spec import ClientFacts

_LEAD_NS = 10_000_000  # between the order to go and the first request
_REMOTE_LEAD_NS = 300_000_000
_SILENCE_LIMIT_S = 30.0  # a running worker reports many times a second
_STOP_LIMIT_S = 5.0


class Watcher(Protocol):
    def starting(self, origin_unix_s: float) -> None:
        """The load is about to start, at about this time."""

    def ended(self, records: list[tuple[Record, bytes]]) -> None: ...

    def order(self, in_flight: int, chunks: int) -> Drain | Stop | None:
        """Asked many times a second; None lets the load go on."""


class Outcome(NamedTuple):
    facts: ClientFacts | None
    sent: int
    losses: list[str]  # what became of each worker that did not finish


class Crew:
    """Workers live from one measurement to the next, on this machine or on the Ray cluster at `ray`."""

    def __init__(self, ray: str | None = None) -> None:
        self._open_files = raise_open_files()
        self._cluster = None if ray is None else Cluster(ray)
        self._links: list[Link] = []
        self._working: list[Link] = []
        self._offsets: dict[str | None, tuple[int, int]] = {}  # by host
        self._inbox: SimpleQueue[tuple[int, Report | Lost]] = SimpleQueue()
        self._pipe = os.pipe() if os.name == "posix" and not self._cluster else None
        if self._pipe:
            os.set_blocking(self._pipe[0], False)

    def affordable(self, needed: int) -> int:
        """How many workers to use unasked. All of a cluster's nodes take part; here, the parent keeps a core."""
        if self._cluster:
            return max(len(self._cluster.hosts), min(needed, sum(host.cores for host in self._cluster.hosts)))
        return min(needed, max(1, usable_cores() - 1))

    @property
    def open_files(self) -> float:
        """How many connections each worker can hold."""
        return min(host.node.open_files for host in self._cluster.hosts) if self._cluster else self._open_files

    def hire(self, count: int) -> None:
        inbox = self._inbox
        for number in range(len(self._links), count):

            def deliver(report: Report | Lost, number: int = number) -> None:
                inbox.put((number, report))

            self._links.append(self._cluster.link(deliver) if self._cluster else LocalLink(deliver, self._pipe or ()))

    def dismiss(self) -> None:
        links, self._links, self._inbox = self._links, [], SimpleQueue()
        for link in links:
            link.close()

    def close(self) -> None:
        self.dismiss()
        if self._cluster:
            self._cluster.close()
        for fd in self._pipe or ():
            os.close(fd)

    def prepare(self, job: Job, workers: int) -> None:
        """Return once every worker has its connections open and its first requests built."""
        self.hire(workers)
        self._working = self._links[:workers]
        try:
            self._hand_out(job, self._working)
            one_per_host = {link.host: link for link in self._working}
            self._offsets = {host: link.clock_offset_ns() for host, link in one_per_host.items()}
        except BaseException:
            self.dismiss()
            raise

    def drive(self, watcher: Watcher) -> Outcome:
        """Run the prepared job."""
        try:
            outcome = _Gathering(self._working, self._offsets, self._inbox, watcher).run()
        except BaseException:
            self.dismiss()
            raise
        if outcome.losses:
            self.dismiss()
        return outcome

    def _hand_out(self, job: Job, links: list[Link]) -> None:
        cap = job.spec.load.max_in_flight
        if self._pipe and cap and cap <= MAX_SLOTS and len(links) > 1:
            SharedSlots(*self._pipe).reset(cap)
            job = job._replace(slots_pipe=self._pipe)
        for number, link in enumerate(links):
            link.send(job._replace(share=Share(number, len(links))))
        waiting = len(links)
        while waiting:
            number, report = self._inbox.get()
            if isinstance(report, messages.Failed):
                host = links[number].host
                raise type(report.error)(f"On {host}: {report.error}") if host else report.error
            if isinstance(report, Lost):
                raise MeasurementError(f"{_name(links, number)} was lost before the load began: {report.why}.")
            waiting -= isinstance(report, messages.Ready)


def _name(links: list[Link], number: int) -> str:
    host = links[number].host
    return f"Worker {number + 1} of {len(links)}" + (f" on {host}" if host else "")


class _Gathering:
    """Losing a worker stops the others, since the load is then no longer the one asked for."""

    def __init__(
        self,
        links: list[Link],
        offsets: dict[str | None, tuple[int, int]],
        inbox: "SimpleQueue[tuple[int, Report | Lost]]",
        watcher: Watcher,
    ) -> None:
        self._links, self._offsets, self._inbox, self._watcher = links, offsets, inbox, watcher
        self._latest = dict.fromkeys(range(len(links)), Batch([], 0, 0, 0))
        self._silent_s: dict[int, float] = {}  # by worker that is still running
        self._between_bursts: set[int] = set()
        self._facts: list[ClientFacts] = []
        self._losses: list[str] = []
        self._draining = self._stopping = False

    def run(self) -> Outcome:
        self._watcher.starting(time.time() + self._lead_ns / 1e9)
        self._silent_s = dict.fromkeys(self._latest, 0.0)
        self._go()
        while self._silent_s:
            try:
                self._take(*self._inbox.get(timeout=0.1))
            except Empty:
                self._count_silence(0.1)
            in_flight = sum(batch.in_flight for batch in self._latest.values())
            order = self._watcher.order(in_flight, sum(batch.chunks for batch in self._latest.values()))
            if self._losses or isinstance(order, Stop):
                if not self._stopping:
                    self._stopping = True
                    self._tell_all(Stop())
            elif isinstance(order, Drain):
                if not self._draining:
                    self._draining = True
                    self._tell_all(order)
            elif self._silent_s and self._between_bursts >= self._silent_s.keys():
                self._go()
        return Outcome(self._merged_facts(), sum(batch.sent for batch in self._latest.values()), self._losses)

    @property
    def _lead_ns(self) -> int:
        return _REMOTE_LEAD_NS if any(link.host for link in self._links) else _LEAD_NS

    def _tell_all(self, order: Drain | Stop) -> None:
        for number in self._silent_s:
            self._links[number].send(order)

    def _go(self) -> None:
        self._between_bursts.clear()
        at_ns = perf_counter_ns() + self._lead_ns
        for number in self._silent_s:
            link = self._links[number]
            link.send(Go(at_ns + self._offsets[link.host][0]))

    def _take(self, number: int, report: Report | Lost) -> None:
        if number not in self._silent_s:
            return
        if isinstance(report, Batch):
            self._latest[number] = report._replace(ended=[])
            self._watcher.ended(report.ended)
            # Silence is counted in the others' reports and in empty waits, so a paused parent blames nobody.
            self._count_silence(0.05 / len(self._silent_s))
            if number in self._silent_s:
                self._silent_s[number] = 0.0
        elif isinstance(report, messages.BurstEnded):
            self._between_bursts.add(number)
        elif isinstance(report, messages.Done):
            self._facts.append(report.facts)
            del self._silent_s[number]
        elif isinstance(report, Lost | messages.Failed):
            self._lose(number, report.why if isinstance(report, Lost) else str(report.error))

    def _count_silence(self, seconds: float) -> None:
        for number in list(self._silent_s):
            self._silent_s[number] += seconds
            if self._silent_s[number] > (_STOP_LIMIT_S if self._stopping else _SILENCE_LIMIT_S):
                self._lose(number, "it stopped answering")

    def _lose(self, number: int, why: str) -> None:
        del self._silent_s[number]
        self._losses.append(f"{_name(self._links, number)}: {why}")

    def _merged_facts(self) -> ClientFacts | None:
        if not self._facts:
            return None
        hosts = [
            {
                "name": host,
                "workers": sum(link.host == host for link in self._links),
                "clock_offset_ms": offset / 1e6,
                "clock_error_ms": error / 1e6,
            }
            for host, (offset, error) in self._offsets.items()
            if host
        ]
        return ClientFacts(
            clock=max(facts.clock for facts in self._facts),  # "user", if any worker had to use it
            workers=len(self._links),
            cpu_share=max((facts.cpu_share for facts in self._facts if facts.cpu_share), default=None),
            loop_lag_max_ms=max((f.loop_lag_max_ms for f in self._facts if f.loop_lag_max_ms), default=None),
            clock_steps=max(facts.clock_steps for facts in self._facts),
            hosts=hosts,
        )
