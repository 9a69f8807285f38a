"""Decides which request goes next and when. Times are seconds from the start, on the caller's clock."""

import heapq
import itertools
import math
from collections.abc import Iterator

from msgspec import Struct, structs

from infermeter._load.schedule import arrival_offsets, client_phases, first_time_at, mean_rate, planned_requests
from infermeter._load.slots import OwnSlots, Slots
from infermeter._model.load import Extent, Load
from infermeter._model.request import Workload


class Share(Struct, frozen=True):
    """One worker's part of the load: every `workers`-th seat of a closed loop, or arrival of an open one."""

    worker: int = 0
    workers: int = 1

    def of(self, count: int) -> range:
        return range(self.worker, count, self.workers)


class Ticket(Struct, frozen=True, gc=False):
    """Leave to send one request. `ready_s` − `due_s` is its wait."""

    index: int
    conversation: int
    turn: int
    seat: int | None  # which of a closed loop's users, or which client
    due_s: float
    ready_s: float

    @property
    def warmup(self) -> bool:
        return self.index < 0


class Pacer:
    """Call `take` until it gives None, and `finish` once for each ticket; `next_due` says when to ask again."""

    def __init__(
        self,
        load: Load,
        extent: Extent,
        seed: int,
        workload: Workload,
        share: Share | None = None,
        slots: Slots | None = None,
        whole_conversations: bool = False,
    ) -> None:
        self._load, self._extent, self._workload = load, extent.settled(load), workload
        self._share = share = share or Share()
        self.planned = planned_requests(load, extent, workload)
        self._whole_conversations = whole_conversations  # even past --duration, where the server holds state for them
        self._limit = self.planned or self._extent.requests or math.inf
        self._level = int(load.level or 1)
        self._pending: list[tuple[float, int, Ticket]] = []
        self._order = itertools.count()
        self._start_s = self._extent.warmup_s  # of the measured part; a closed loop may learn it only later
        self._slots = slots or (OwnSlots(len(share.of(load.max_in_flight))) if load.max_in_flight else None)
        self._draining = False
        self.in_flight = 0
        self.blocked = False  # a request is due, but no slot is free
        self.between_bursts = False  # waits for `start_burst`, which only workers that share a burst must call
        self._warmups = self._conversations = 0  # how many this pacer has handed out, in a closed loop
        self.seats = share.of(self._level) if load.shape in ("concurrency", "burst", "clients") else range(0)

        if load.shape == "concurrency":
            for seat in self.seats:
                self._fill_seat(seat, 0.0)
        elif load.shape == "burst":
            self.start_burst(0.0)
        elif load.shape == "clients":
            self._phases = client_phases(load, seed)
            self._beats = dict.fromkeys(self.seats, 0)
            self._scripts = {seat: self._client_script(seat) for seat in self.seats}
            for seat in self.seats:
                self._pace_client(seat, None, 0.0)
        else:
            self._arrivals = self._open_loop(seed)
            self._push(next(self._arrivals, None))

    @property
    def done(self) -> bool:
        return not (self._pending or self.in_flight or self.between_bursts)

    def next_due(self) -> float:
        """Infinite if nothing can be sent until a request ends."""
        return self._pending[0][0] if self._pending and not self.blocked else math.inf

    def conversations(self) -> Iterator[int]:
        """The measured conversations that this pacer may hand out, in about their order."""
        numbers = map(self._own_number, itertools.count()) if self.seats else iter(self._share.of(2**62))
        return itertools.takewhile(lambda number: self._workload.requests_before(number) < self._limit, numbers)

    def take(self, now: float) -> Ticket | None:
        while self._pending and self._pending[0][0] <= now:
            free_since = self._slots.acquire(self._pending[0][0]) if self._slots else 0.0
            self.blocked = free_since is None
            if free_since is None:
                return None
            ticket = heapq.heappop(self._pending)[2]
            if free_since > ticket.ready_s:
                ticket = structs.replace(ticket, ready_s=min(free_since, now))
            if ticket.seat is None and not ticket.turn:
                if self._slots and ticket.ready_s > max(ticket.due_s, self._end_s):
                    self._slots.release(free_since)  # time ran out on the backlog, which stays unsent
                    continue
                self._push(next(self._arrivals, None))
            self.in_flight += 1
            return ticket
        return None

    def turns(self, conversation: int) -> int:
        """Fewer than the workload's where --requests cuts the conversation short."""
        if conversation < 0:
            return 1
        before = self._workload.requests_before
        return int(min(self._limit, before(conversation + 1))) - before(conversation)

    def finish(self, ticket: Ticket, at: float, *, ok: bool = True, think_s: float = 0.0) -> None:
        """A failed turn ends its conversation."""
        self.in_flight -= 1
        if self._slots:
            self._slots.release(at)
            self.blocked = False
        if self._draining:
            return
        following = None
        in_time = self.planned or self._whole_conversations or at + think_s < self._end_s
        if ok and in_time and ticket.turn + 1 < self.turns(ticket.conversation):
            at += think_s
            following = Ticket(ticket.index + 1, ticket.conversation, ticket.turn + 1, ticket.seat, at, at)
        if ticket.seat is not None and self._load.shape == "clients":
            self._pace_client(ticket.seat, following, at)
        elif following or ticket.seat is None:
            self._push(following)
        elif self._load.shape == "concurrency":
            self._fill_seat(ticket.seat, at)
        elif self.done:
            self.between_bursts = True
            if self._share.workers == 1:
                self.start_burst(at)

    def drain(self) -> None:
        """Hand out no more tickets."""
        self._pending.clear()
        self._draining, self.between_bursts = True, False

    def start_burst(self, at: float) -> None:
        """Every worker counts the whole burst, so that all agree on when the warm-up and the load end."""
        if self._warming_up(self._warmups, at):
            size = min(self._level, (self._extent.warmup_requests or 2**63) - self._warmups)
            tickets = [_warmup_ticket(self._warmups + seat, seat, at) for seat in range(size)]
            self._warmups += size
        else:
            numbers = range(self._conversations, self._conversations + self._level) if self._measuring(at) else ()
            tickets = [t for seat, number in enumerate(numbers) if (t := self._opening(number, seat, at))]
            self._conversations += self._level
        for ticket in tickets[self._share.worker :: self._share.workers]:
            self._push(ticket)
        self.between_bursts = bool(tickets) and not self._pending

    @property
    def _end_s(self) -> float:
        return (self._start_s or 0.0) + (self._extent.duration_s or math.inf)

    def _push(self, ticket: Ticket | None) -> None:
        if ticket:
            heapq.heappush(self._pending, (ticket.ready_s, next(self._order), ticket))

    def _opening(self, conversation: int, seat: int | None, at: float) -> Ticket | None:
        index = self._workload.requests_before(conversation)
        return Ticket(index, conversation, 0, seat, at, at) if index < self._limit else None

    def _warming_up(self, number: int, at: float) -> bool:
        return number < (self._extent.warmup_requests or 0) or at < (self._extent.warmup_s or 0)

    def _measuring(self, at: float) -> bool:
        if self._start_s is None:
            self._start_s = at
        return at < self._end_s

    def _own_number(self, count: int) -> int:
        """The `count`-th number dealt to this worker's seats, when numbers go round all seats in turn."""
        rounds, place = divmod(count, len(self.seats))
        return rounds * self._level + self.seats[place]

    def _fill_seat(self, seat: int, at: float) -> None:
        if self._warming_up(number := self._own_number(self._warmups), at):
            self._warmups += 1
            return self._push(_warmup_ticket(number, seat, at))
        if self._measuring(at) and self._load.stages:
            start = self._start_s or 0.0
            at = start + first_time_at(self._load.stages, (seat + 0.5) / self._level, at - start)
        if at < self._end_s:
            self._push(self._opening(self._own_number(self._conversations), seat, at))
            self._conversations += 1
        return None

    def _paced_warmup(self, rate: float) -> int:
        """How many warm-up requests precede the measured part at this rate; fixes that part's start."""
        count = self._extent.warmup_requests or round((self._extent.warmup_s or 0) * rate)
        self._start_s = count / rate
        return count

    def _open_loop(self, seed: int) -> Iterator[Ticket]:
        trace = self._workload.offsets_s if self._load.shape == "trace" else None
        rate, speed = mean_rate(self._load, self._workload), self._load.level or 1
        offset = arrival_offsets(self._load, self.planned or 0, seed)
        warmups = self._paced_warmup(rate)
        for number in self._share.of(warmups):
            yield _warmup_ticket(number, None, number / rate)
        for number in self._share.of(self.planned or 0):
            if (index := self._workload.requests_before(number)) >= self._limit:
                return
            due = warmups / rate + (offset(index) if trace is None else float(trace[number]) / speed)
            yield Ticket(index, number, 0, None, due, due)

    def _client_script(self, seat: int) -> Iterator[Ticket | None]:
        for number in range(seat, self._paced_warmup(self._load.rate or 1), self._level):
            yield _warmup_ticket(number, seat, 0.0)
        for number in itertools.count(seat, self._level):
            yield self._opening(number, seat, 0.0)

    def _pace_client(self, seat: int, following: Ticket | None, free_s: float) -> None:
        ticket = following or next(self._scripts[seat])
        period = 1 / (self._load.client_rate or 1)
        due = self._phases[seat] + self._beats[seat] * period
        self._beats[seat] += 1
        if ticket and (free_s <= max(due, self._end_s + period) or (following and self._whole_conversations)):
            self._push(structs.replace(ticket, due_s=max(due, ticket.due_s), ready_s=max(due, free_s)))


def _warmup_ticket(number: int, seat: int | None, at: float) -> Ticket:
    return Ticket(-1 - number, -1 - number, 0, seat, at, at)
