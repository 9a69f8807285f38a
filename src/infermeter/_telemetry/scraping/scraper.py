"""Scrapes pages in the background, each in a thread of its own so that a slow one holds up no other."""

import threading
import time
from collections.abc import Callable, Sequence

from infermeter._telemetry.scraping.page import FetchError, Snapshot
from infermeter._telemetry.scraping.page_log import PageLog

Reader = Callable[[], Snapshot]
Pause = Callable[[float, float, float], float]  # from the time elapsed, the quickest scrape and the last one's CPU time


class Scraper:
    """Takes a first snapshot of every page before it returns, and a last one in `finish`."""

    def __init__(self, readers: Sequence[Reader], pause: Pause, timeout_s: float, elapsed: Callable[[], float]) -> None:
        self._logs = [PageLog() for _ in readers]
        self._pause, self._timeout_s, self._elapsed = pause, timeout_s, elapsed
        self._stopping, self._lock = threading.Event(), threading.Lock()
        self._open = True
        self._begun = [threading.Event() for _ in readers]
        self._ended = [threading.Event() for _ in readers]
        for index, reader in enumerate(readers):
            threading.Thread(target=self._follow, args=(index, reader), name="scrape", daemon=True).start()
        self._wait(self._begun)

    @property
    def answered(self) -> bool:
        return any(log.times for log in self._logs)

    def finish(self) -> list[PageLog]:
        self._stopping.set()
        self._wait(self._ended)
        self.abandon()
        return self._logs

    def abandon(self) -> None:
        with self._lock:
            self._open = False
        self._stopping.set()

    def _wait(self, events: list[threading.Event]) -> None:
        deadline = time.monotonic() + self._timeout_s + 0.5
        for event, log in zip(events, self._logs, strict=True):
            if not event.wait(max(0.0, deadline - time.monotonic())):
                with self._lock:
                    log.fail(self._elapsed(), f"no complete answer came within {self._timeout_s:g} s")

    def _follow(self, index: int, read: Reader) -> None:
        log, quickest, last = self._logs[index], self._timeout_s, False
        while self._open:
            began, cpu = time.monotonic(), time.thread_time()
            try:
                answer: Snapshot | FetchError = read()
            except FetchError as error:
                answer = error
            with self._lock:
                if not self._open:
                    break
                if isinstance(answer, Snapshot):
                    log.add(self._elapsed(), answer)
                else:
                    log.fail(self._elapsed(), str(answer))
            self._begun[index].set()
            if last or log.changing:
                break
            quickest = min(quickest, time.monotonic() - began)
            last = self._stopping.wait(self._pause(self._elapsed(), quickest, time.thread_time() - cpu))
        self._ended[index].set()
