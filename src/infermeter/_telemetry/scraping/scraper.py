"""Scrapes pages in the background, each in a thread of its own so that a slow one holds up no other."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from infermeter._telemetry.fetch import FetchError
from infermeter._telemetry.scraping.page import Snapshot
from infermeter._telemetry.scraping.page_log import PageLog

Reader = Callable[[], Snapshot]
Pause = Callable[[float, float, float], float]  # from the time elapsed, the quickest scrape and the last one's CPU time


class Scraper:
    """Begins at once, and takes a last snapshot of every page in `finish`."""

    def __init__(self, readers: Sequence[Reader], pause: Pause, timeout_s: float, elapsed: Callable[[], float]) -> None:
        self._logs = [PageLog() for _ in readers]
        self._pause, self._timeout_s, self._elapsed = pause, timeout_s, elapsed
        self._stopping, self._lock = threading.Event(), threading.Lock()
        self._open = True
        self._begun = [threading.Event() for _ in readers]
        self._ended = [threading.Event() for _ in readers]
        for index, reader in enumerate(readers):
            threading.Thread(target=self._follow, args=(index, reader), name="scrape", daemon=True).start()

    def await_baseline(self) -> bool:
        """Waits for the first scrape of every page, and says whether any answered."""
        self._wait(self._begun)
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


def read_once(readers: Sequence[Reader], timeout_s: float) -> dict[int, Snapshot]:
    """The pages that answer in time, by their place among the readers."""
    answers = {}

    def read(index: int) -> None:
        with suppress(FetchError):
            answers[index] = readers[index]()

    threads = [threading.Thread(target=read, args=(index,), daemon=True) for index in range(len(readers))]
    deadline = time.monotonic() + timeout_s
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))
    return dict(answers)
