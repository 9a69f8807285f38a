"""Keeps connections ready ahead of need, and drops idle ones before the server does. There is no cap on them."""

import errno
import math
import re
import socket
import ssl
from collections import deque
from dataclasses import dataclass, field
from time import perf_counter_ns
from urllib.parse import urlsplit

from infermeter._driver.clock import UserClock
from infermeter._driver.connection import Connection, Route
from infermeter._driver.poller import READ, WRITE, Epoll, Selector
from infermeter._io.http import connection_advice, tls_context
from infermeter._model.errors import MeasurementError
from infermeter._model.target import Endpoint, Target
from infermeter._protocols.api import ReplyError

_IDLE_LIMIT_S = 4.0  # uvicorn, Node and llama.cpp close after 5
_CROSSING_S = 0.25
_OUT_OF_SOCKETS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)


@dataclass(slots=True)
class Pool:
    route: Route
    size: int  # the least number of connections
    rate: float  # of arrivals, which says how many more to hold spare
    most: float = math.inf  # past this, none is opened ahead of need
    total: int = 0
    idle: dict[Connection, None] = field(default_factory=dict)  # the latest to be used comes last
    opening: deque[Connection] = field(default_factory=deque)  # not yet promised to a request


def find_route(target: Target, endpoint: Endpoint) -> tuple[Route, socket.socket]:
    """Resolve the name once, by making the first connection."""
    proxy = urlsplit(endpoint.proxy) if endpoint.proxy else None
    address = (proxy.hostname, proxy.port or 80) if proxy else (endpoint.host, endpoint.port)
    try:
        sock = socket.create_connection(address, target.connect_timeout_s)
    except OSError as error:
        raise MeasurementError(connection_advice(endpoint, error)) from None
    tls = tls_context(target.ca_pem, target.insecure) if endpoint.scheme == "https" else None
    return Route(endpoint, sock.family, sock.getpeername(), tls), sock


def connect_error(error: OSError) -> ReplyError:
    if error.errno in _OUT_OF_SOCKETS and not isinstance(error, ssl.SSLError):
        return ReplyError("client_sockets", str(error))
    return ReplyError("tls" if isinstance(error, ssl.SSLError) else "connect", str(error))


class Pools:
    def __init__(self, pools: dict[int, Pool], poller: Epoll | Selector, clock: UserClock) -> None:
        self.by_fd: dict[int, Connection] = {}
        self.opening: dict[Connection, None] = {}
        self.last_error: OSError | None = None
        self._pools, self._poller, self._clock = pools, poller, clock
        self._idle: dict[Connection, None] = {}  # of all pools, oldest first
        self._short = set(pools)  # may have fewer connections than they should
        self._idle_limit_s = _IDLE_LIMIT_S
        self._connecting_s = 0.0
        self._replies = self._closed_after_reply = 0
        self._reuses = True

    def open(self, key: int, connected: socket.socket | None = None) -> Connection:
        pool = self._pools[key]
        connection = Connection(pool.route, key, self._clock, connected)
        pool.total += 1
        pool.opening.append(connection)
        self.by_fd[connection.fd] = connection
        self.opening[connection] = None
        self._poller.register(connection.fd, WRITE)
        return connection

    def take(self, key: int, *, fresh: bool = False) -> Connection:
        """An open connection if there is one; else one that is still being set up."""
        pool = self._pools[key]
        while pool.idle and not fresh:
            connection = pool.idle.popitem()[0]
            del self._idle[connection]
            if not connection.hung_up():
                return connection
            self.closed_by_server(connection)
        if not pool.opening:
            self.open(key)
        return pool.opening.popleft()

    def advance(self, connection: Connection) -> bool:
        """Take the next step in setting it up; return whether it is open."""
        assert connection.set_up
        wanted = next(connection.set_up, None)
        self._poller.modify(connection.fd, wanted or READ)
        if wanted is None:
            connection.set_up = None
            del self.opening[connection]
            self._connecting_s = min(1.0, (perf_counter_ns() - connection.since_ns) / 1e9)
            if not connection.exchange:
                self._pools[connection.pool].opening.remove(connection)
                self.put_back(connection)
        return wanted is None

    def put_back(self, connection: Connection, keep_alive: str | None = None) -> None:
        if connection.used and not self._reuses:
            return self.drop(connection)
        if keep_alive and (hint := re.search(r"timeout=(\d{1,6})", keep_alive)):
            self._idle_limit_s = max(0.5, 0.8 * int(hint[1]))
        self._replies += connection.used
        connection.since_ns = perf_counter_ns()
        self._pools[connection.pool].idle[connection] = self._idle[connection] = None
        return None

    def crossed(self, since_ns: int) -> bool:
        """Whether a close that arrives now was probably decided on before that moment's bytes got there."""
        return (perf_counter_ns() - since_ns) / 1e9 < _CROSSING_S + 2 * self._connecting_s

    def closed_by_server(self, connection: Connection) -> None:
        """Some servers, llama.cpp among them, close after every stream without saying so. Then reuse stops."""
        self._closed_after_reply += connection.used and self.crossed(connection.since_ns)
        if self._closed_after_reply >= max(2, self._replies / 2):
            self._reuses = False
        self.drop(connection)

    def drop(self, connection: Connection) -> None:
        pool = self._pools[connection.pool]
        pool.total -= 1
        if connection.set_up and connection in pool.opening:
            pool.opening.remove(connection)
        for holder in (pool.idle, self._idle, self.opening):
            holder.pop(connection, None)
        self._short.add(connection.pool)
        del self.by_fd[connection.fd]
        self._poller.unregister(connection.fd)
        connection.sock.close()
        connection.set_up = None

    def top_up(self, key: int) -> None:
        pool = self._pools[key]
        spare = math.ceil(pool.rate * (0.05 + 2 * self._connecting_s))
        while pool.total < pool.size or (len(pool.idle) + len(pool.opening) < spare and pool.total < pool.most):
            try:
                self.open(key)
            except OSError:  # a request that then finds no connection reports the cause
                return

    def tidy(self, now_ns: int, more_to_send: bool) -> None:
        while self._idle and (now_ns - (oldest := next(iter(self._idle))).since_ns) / 1e9 > self._idle_limit_s:
            self.drop(oldest)
        while more_to_send and self._short:
            self.top_up(self._short.pop())
