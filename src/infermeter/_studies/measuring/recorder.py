"""Follows one running measurement in the parent process: stores its records, tallies them and reports progress."""

import signal
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from infermeter._driver.messages import Drain, Stop
from infermeter._metrics.tally import Tally
from infermeter._model.progress import Listener, Progress
from infermeter._model.record import Record
from infermeter._model.secrets import scrub
from infermeter._model.spec import Ending, Measurement
from infermeter._model.target import Target
from infermeter._store.folder import ResultFolder
from infermeter._studies.measuring.audio import settle

# Sees each record, warm-up included, and may end the measurement early.
Watch = Callable[[Record], Ending | None]
_PROGRESS_EVERY_S = 0.25
_DRAIN_LIMIT_S = 30.0
_RECENT_LOOKS = 12
_MAX_MESSAGE = 500


class _Look(NamedTuple):
    at_s: float
    ended: int
    chunks: int


class Recorder:
    def __init__(
        self,
        measurement: Measurement,
        target: Target,
        folder: ResultFolder,
        listener: Listener,
        on_start: Callable[[float], None],
        watch: Watch | None,
    ) -> None:
        self.tally = Tally(measurement.spec)
        self.ending: Ending | None = None  # set if it must end early
        self.write_error: OSError | None = None
        self.input_tokens = self.conversations = 0  # of all that was written, warm-up included
        self._measurement, self._folder, self._listener = measurement, folder, listener
        self._target, self._on_start, self._watch = target, on_start, watch
        self._start_s = time.monotonic()
        self._measuring_since_s: float | None = None
        self._looks: deque[_Look] = deque(maxlen=_RECENT_LOOKS)
        self._recent: deque[Record] = deque(maxlen=50)
        self._ok = 0
        self._drain_until_s: float | None = None

    def starting(self, origin_unix_s: float) -> None:
        self._on_start(origin_unix_s)
        self._start_s = time.monotonic()
        self._looks.append(_Look(0.0, 0, 0))

    def ended(self, ended: list[tuple[Record, bytes]]) -> None:
        records = [record for record, _ in ended]
        for record, kept in ended:
            if kept:
                with self._writing():
                    settle(record, kept, self._target, self._folder.path)
            record.message = record.message and scrub(record.message)[:_MAX_MESSAGE]
            record.finish_reason = record.finish_reason and scrub(record.finish_reason)[:_MAX_MESSAGE]
        if records and not self.write_error:
            with self._writing():
                self._folder.append(records)
        for record in records:
            self.tally.add(record)
            self.input_tokens += (record.input_tokens or 0) * record.written
            self.conversations += record.written and not record.turn
            if record.status == "ok":
                self._ok += 1
                self._recent.append(record)
            if not record.warmup and self._measuring_since_s is None:
                self._measuring_since_s = record.sent_us / 1e6
            if self._watch and not self.ending:
                self.ending = self._watch(record)

    def order(self, in_flight: int, chunks: int) -> Drain | Stop | None:
        elapsed_s = time.monotonic() - self._start_s
        if elapsed_s - self._looks[-1].at_s >= _PROGRESS_EVERY_S:
            self._looks.append(_Look(elapsed_s, self._ok, chunks))
            self._listener.progress(self._progress(in_flight))
        if self.ending == "abandoned":
            # A server that misses a hang-up would still be at work on these requests when the next level starts.
            self._drain_until_s = self._drain_until_s or elapsed_s + _DRAIN_LIMIT_S
            return Drain() if elapsed_s < self._drain_until_s else Stop()
        return Stop() if self.ending else None

    @contextmanager
    def catching_interrupts(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM end the load in good order; a second one ends the program at once."""

        def interrupt(*_: object) -> None:
            if self.ending == "interrupted" and time.monotonic() - first_s[0] > 1:  # launchers pass one on twice
                raise KeyboardInterrupt
            self.ending = "interrupted"
            first_s.append(time.monotonic())

        first_s: list[float] = []
        signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        earlier = {number: signal.signal(number, interrupt) for number in signals}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.write_error, self.ending = error, "failed"

    def _progress(self, in_flight: int) -> Progress:
        spec, counts = self._measurement.spec, self.tally.counts
        (then_s, ended_then, chunks_then), now = self._looks[0], self._looks[-1]
        extent, shares = spec.extent.settled(spec.load), []
        if requests := self._measurement.planned or extent.requests:
            shares.append((counts["ok"] + counts["failed"] + counts["cancelled"]) / requests)
        if extent.duration_s and not self._measurement.planned:
            shares.append((now.at_s - (self._measuring_since_s or now.at_s)) / extent.duration_s if counts else 0.0)
        streamed = [record for record in self._recent if record.chunk_us]
        tokens = sum(record.output_tokens or 0 for record in self._recent)
        if now.chunks:
            per_chunk = tokens / sum(len(record.chunk_us) for record in streamed) if streamed else 1
            output_tps = (now.chunks - chunks_then) * per_chunk / (now.at_s - then_s)
        else:
            output_tps = (now.ended - ended_then) * tokens / len(self._recent) / (now.at_s - then_s) if tokens else 0
        return Progress(
            label=str(spec.load) + (f", repeat {spec.repeat + 1}" if spec.repeat else ""),
            elapsed_s=now.at_s,
            done=min(1.0, max(shares)) if shares else None,
            warming_up=self._measuring_since_s is None and bool(extent.warmup_requests or extent.warmup_s),
            in_flight=in_flight,
            ok=counts["ok"],
            failed=counts["failed"],
            request_rps=(now.ended - ended_then) / (now.at_s - then_s),
            output_tps=output_tps if tokens or (now.chunks and self._target.api != "speech") else None,
            ttft_ms=statistics.median(record.chunk_us[0] for record in streamed) / 1e3 if streamed else None,
            e2e_ms=statistics.median(record.e2e_us for record in self._recent) / 1e3 if self._recent else None,
        )
