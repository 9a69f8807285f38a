"""One worker's part of one measurement: send what is due, read what has come, pass the records on."""

import gc
import math
import time
from collections.abc import Callable
from time import perf_counter_ns

from msgspec import structs

from infermeter._driver.bodies import Bodies
from infermeter._driver.http_transport import HttpTransport
from infermeter._driver.messages import Batch, BurstEnded, Channel, Done, Drain, Go, Job, Ready
from infermeter._driver.transport import CANCELLED, GAVE_UP, Flight, Landed, Transport
from infermeter._load.pacer import Pacer
from infermeter._model.record import Record
from infermeter._protocols.api import Reader, ReplyError

_LONGEST_WAIT_S = 0.005
_SLOT_WAIT_S = 0.0005  # another worker may free a slot at any moment
_TIDY_NS = 50_000_000
_BUILDING_NS = 400_000
_SENDS_PER_TURN = 16
_BACK_OFF_S = 0.05  # after a failed connect, or a closed loop would spin on a dead server


def _open_transport(job: Job, seats: range, landed: Landed) -> Transport:
    if job.target.api == "kserve-grpc":
        from infermeter._driver.grpc_transport import GrpcTransport  # its extra may be missing

        return GrpcTransport(job, seats, landed)
    return HttpTransport(job, seats, landed)


class Loop:
    def __init__(self, job: Job, channel: Channel) -> None:
        self._job, self._channel, spec = job, channel, job.spec
        self._pacer = Pacer(spec.load, spec.extent, spec.salt, job.workload, job.share, job.slots, job.target.is_tensor)
        self._transport = _open_transport(job, self._pacer.seats, self._landed)
        self._bodies = Bodies(job, self._pacer, self._transport.frame)
        self._replies: dict[int, list[str]] = {}
        self._ended: list[tuple[Record, bytes]] = []
        self._start_ns = self._sent = self._chunks = 0
        self._awaits_go = False

    def run(self) -> None:
        cpu_share = None
        try:
            while self._bodies.wanted:
                self._bodies.build_ahead()
            self._channel.report(Ready())
            if isinstance(order := self._channel.orders.get(), Go):
                self._start_ns, cpu_s = order.at_ns, time.process_time()
                self._send_and_read()
                cpu_share = (time.process_time() - cpu_s) / max(0.05, (perf_counter_ns() - order.at_ns) / 1e9)
        finally:
            self._transport.close()
            self._report(0)
        self._channel.report(Done(structs.replace(self._transport.facts(), cpu_share=cpu_share)))

    def _send_and_read(self) -> None:
        pacer, transport, bodies, start_ns = self._pacer, self._transport, self._bodies, self._start_ns
        tidy_ns, more_news = 0, False
        while not pacer.done:
            for _ in range(_SENDS_PER_TURN):
                now_ns = perf_counter_ns()
                if not (ticket := pacer.take((now_ns - start_ns) / 1e9)):
                    break
                flight = bodies.flight(ticket, self._replies.get(ticket.conversation, ()))
                self._sent += not ticket.warmup
                flight.launched_ns = perf_counter_ns()
                transport.launch(flight)
            if pacer.between_bursts and not self._awaits_go:
                self._awaits_go = True
                self._channel.report(BurstEnded())
            if not self._channel.orders.empty() and not self._obey():
                return
            due_ns = start_ns + pacer.next_due() * 1e9
            if now_ns >= tidy_ns:
                self._report(transport.tidy(now_ns, due_ns - now_ns < 2e9 or pacer.between_bursts))
                gc.collect(0)
                tidy_ns = now_ns + _TIDY_NS
            elif not more_news:
                until_ns = now_ns + _BUILDING_NS
                while bodies.wanted and (now_ns := perf_counter_ns()) < min(until_ns, due_ns - bodies.cost_ns):
                    bodies.build_ahead()
            longest_s = _SLOT_WAIT_S if pacer.blocked and self._job.slots else _LONGEST_WAIT_S
            more_news = transport.wait(max(0.0, min(longest_s, (due_ns - perf_counter_ns()) / 1e9)))

    def _obey(self) -> bool:
        """Return whether to go on."""
        if isinstance(order := self._channel.orders.get(), Go):
            self._awaits_go = False
            self._pacer.start_burst((order.at_ns - self._start_ns) / 1e9)
        elif isinstance(order, Drain):
            self._pacer.drain()
        return isinstance(order, Go | Drain)

    def _report(self, open_chunks: int) -> None:
        self._channel.report(Batch(self._ended, self._sent, self._pacer.in_flight, self._chunks + open_chunks))
        self._ended = []

    def _landed(
        self,
        flight: Flight,
        end_ns: int,
        error: ReplyError | None,
        fill: Callable[[Record], None],
        reader: Reader | None,
    ) -> None:
        ticket, request = flight.ticket, flight.call.request
        sent_ns = flight.sent_ns or end_ns
        connecting_ns = flight.connecting_ns if flight.sent_ns else end_ns - flight.launched_ns
        ready_ns = self._start_ns + math.floor(ticket.ready_s * 1e9)
        record = Record(
            measurement=self._job.measurement,
            index=ticket.index,
            status="ok" if not error else "cancelled" if error is CANCELLED or error.kind == GAVE_UP else "failed",
            warmup=ticket.warmup,
            cohort=request.cohort,
            client=ticket.seat if self._job.spec.load.shape == "clients" else None,
            conversation=ticket.conversation if ticket.turn or flight.call.continues else None,
            turn=ticket.turn,
            sent_us=(sent_ns - self._start_ns) // 1000,
            wait_us=round((ticket.ready_s - ticket.due_s) * 1e6) + connecting_ns // 1000,
            send_lag_us=max(0, sent_ns - connecting_ns - ready_ns) // 1000,
            written=flight.sent_ns is not None,
            first_byte_us=flight.first_byte_ns and (flight.first_byte_ns - sent_ns) // 1000,
            end_us=(end_ns - sent_ns) // 1000,
            asked_input_tokens=request.input_tokens,
            asked_output_tokens=request.output_tokens,
            shared_tokens=request.shared_tokens,
        )
        if error and error is not CANCELLED:
            record.error, record.message = error.kind, str(error)
        fill(record)
        self._ended.append((record, reader.kept if reader and not error else b""))
        self._sent -= not (ticket.warmup or record.written)
        self._chunks += reader.chunks if reader else 0
        if reader and not error and flight.call.continues:
            self._replies.setdefault(ticket.conversation, []).append(reader.text)
        else:
            self._replies.pop(ticket.conversation, None)
        at = (end_ns - self._start_ns) / 1e9 + (0 if record.written else _BACK_OFF_S)
        self._pacer.finish(ticket, at, ok=not error, think_s=request.think_s)
