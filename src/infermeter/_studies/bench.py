"""Measures specs on one server. Sweeps, searches and studies are loops over `Bench.measure`."""

import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Self

import msgspec
from msgspec import structs

from infermeter._driver.limits import check_open_files, most_workers, usable_cores, workers_needed
from infermeter._driver.messages import Job
from infermeter._load.schedule import mean_rate, planned_requests
from infermeter._metrics.point import summarize
from infermeter._model.errors import MeasurementError
from infermeter._model.load import Load
from infermeter._model.note import Note
from infermeter._model.request import Request, Workload
from infermeter._model.result import Point
from infermeter._model.secrets import public_url
from infermeter._model.spec import Measurement, Spec
from infermeter._model.target import Target
from infermeter._model.telemetry import TelemetrySpec
from infermeter._model.workload import WorkloadSpec
from infermeter._store.folder import read_records
from infermeter._studies.probe import Probe
from infermeter._studies.recorder import Recorder, Watch
from infermeter._studies.session import Session
from infermeter._telemetry.monitor import Monitor
from infermeter._workloads.source import Calibration, Source, open_source


class Bench:
    """The constructor reads the workloads' files and contacts nothing; entering it probes the server."""

    def __init__(
        self, session: Session, target: Target, telemetry: TelemetrySpec, workloads: Iterable[WorkloadSpec]
    ) -> None:
        self.session, self.target = session, target
        self.input_tokens = self.output_tokens = 0  # spent so far, probe and warm-up included
        for record in read_records(session.folder.path) if session.earlier else ():
            self._spend((record.input_tokens or 0) * record.written, record.output_tokens or 0)
        self.before_trial: Callable[[Request], None] | None = None  # may raise, to keep to a budget
        self._sources: dict[bytes, Source] = {_key(spec): open_source(spec, target.api) for spec in workloads}
        self._calibrations: dict[bytes, Calibration] = {}
        self.monitor = Monitor(telemetry, target)
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as exits:
            self.session.crew.hire(1)  # it starts up while the probe runs
            if proxy := self.target.endpoints[0].proxy:
                self.session.listener.say(f"Going through the proxy {public_url(proxy)}; --proxy none goes direct")
            self._probe()
            exits.enter_context(self.monitor)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def check(self, loads: Iterable[Load]) -> None:
        """Refuse now what this machine could not carry later."""
        for load in loads:
            check_open_files(load, self._workers(load, load.rate, 0))

    def workload(self, spec: Spec, attempt: int = 0) -> Workload:
        key, extent = _key(spec.workload), spec.extent.settled(spec.load)
        warmups = extent.warmup_requests or (2**31 if extent.warmup_s else 0)
        return self._sources[key].workload(spec.salt + attempt, self._calibrations[key], warmups=warmups)

    def measure(self, spec: Spec, watch: Watch | None = None) -> Point:
        """The point also joins the session's, even if this then raises because the load was cut short."""
        session = self.session
        if recalled := session.recall(spec):
            return recalled
        # The server has cached the prompts of an attempt that was cut short.
        workload = self.workload(spec, attempt=session.attempts(spec))
        rate = mean_rate(spec.load, workload) if spec.load.shape in ("rate", "trace", "clients") else None
        workers = self._workers(spec.load, rate, workload.request(0).output_tokens or 0)
        check_open_files(spec.load, workers)
        measurement = Measurement(
            number=session.next_number,
            spec=spec,
            started=time.time(),
            planned=planned_requests(spec.load, spec.extent, workload),
        )

        def start(origin_unix_s: float) -> None:
            try:
                session.begin()
                session.folder.save_measurement(measurement)
            except OSError as error:
                raise MeasurementError(f"Cannot write to {session.folder.path}: {error.strerror}.") from None
            self.monitor.start(origin_unix_s)

        recorder = Recorder(measurement, self.target, session.folder, session.listener, start, watch)
        session.crew.prepare(Job(self.target, spec, workload, measurement.number), workers)
        with recorder.catching_interrupts():
            outcome = session.crew.drive(recorder)
            faults = [Note("worker_lost", f"{loss}. Its open requests count as cancelled.") for loss in outcome.losses]
            if error := recorder.write_error:
                message = f"The load was stopped, because its last records could not be written: {error.strerror}."
                faults.append(Note("disk_full", message))
            measurement = structs.replace(
                measurement,
                sent=outcome.sent,
                ending="failed" if faults else recorder.ending or "done",
                client=outcome.facts,
                server=self.monitor.stop(recorder.tally.received_tokens or None),
                warnings=faults,
            )
            point = summarize(recorder.tally, measurement)
            self._keep(measurement, point, recorder)
        if recorder.ending == "interrupted":
            raise KeyboardInterrupt
        if faults:
            raise MeasurementError(faults[0].message)
        return point

    def _keep(self, measurement: Measurement, point: Point, recorder: Recorder) -> None:
        self.session.measured.append((measurement, point))
        self._spend(recorder.input_tokens, recorder.tally.received_tokens)
        if recorder.tally.oddities.simulated:
            self.session.note(kind="simulated")
        try:
            self.session.folder.save_measurement(measurement)
        except OSError as error:
            raise MeasurementError(f"Cannot write to {self.session.folder.path}: {error.strerror}.") from None

    def _spend(self, input_tokens: int, output_tokens: int) -> None:
        self.input_tokens += input_tokens
        self.output_tokens += output_tokens

    def _workers(self, load: Load, rate: float | None, output_tokens: float) -> int:
        """One core stays free for this process."""
        automatic = min(workers_needed(load, rate, output_tokens), max(1, usable_cores() - 1))
        return int(min(self.session.workers or automatic, most_workers(load)))

    def _probe(self) -> None:
        session, probe = self.session, Probe(self.target, self.session.listener)
        for caller in probe.callers:
            caller.before_asking, caller.spend = self.before_trial, self._spend
        counts: dict[str, int | None] = {}

        def count(request: Request) -> int | None:
            if request.prompt not in counts:
                counts[request.prompt] = probe.count(request)
            return counts[request.prompt]

        try:
            probe.run()
            for key, source in self._sources.items():
                self._sources[key] = source = source.fit_context(probe.context_tokens)
                calibration = source.calibrate(count, session.seed) if probe.answers else Calibration()
                self._calibrations[key] = calibration
                probe.check(source.workload(session.seed, calibration).request(-1))
                session.warn(*source.warnings)
        finally:
            probe.close()
        self.target = probe.target
        session.warn(*probe.warnings)
        described = [
            source.describe() | {"calibration": msgspec.to_builtins(self._calibrations[key])}
            for key, source in self._sources.items()
        ]
        session.note(
            target=self.target.public() | {"fields": probe.fields, "context_tokens": probe.context_tokens},
            workload=described[0] if len(described) == 1 else {"workloads": described},
        )
        if any(caller.simulated for caller in probe.callers):
            session.note(kind="simulated")


def _key(spec: WorkloadSpec) -> bytes:
    return msgspec.json.encode(spec)
