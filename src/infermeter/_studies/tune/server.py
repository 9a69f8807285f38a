"""One launch of an engine: start it, wait until it is healthy, and leave nothing of it behind."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import httpx

from infermeter._io.http import http_client
from infermeter._model.errors import MeasurementError
from infermeter._model.secrets import scrub
from infermeter._model.target import Target
from infermeter._studies.tune import guardian
from infermeter._studies.tune.engines import Launch

_OUT_OF_MEMORY = re.compile(
    r"(?i)out ?of ?memory|\bOOM\b|no available memory|not enough memory|(failed|unable) to allocate|bad_alloc"
    r"|larger than the (available KV|maximum number of tokens that can be stored)|less than desired GPU memory"
)
_ERROR = re.compile("(?i)error|fail|invalid|unknown|unrecognized")
_TAIL_BYTES = 1 << 16


class TrialError(Exception):
    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class Server:
    def __init__(self, process: "subprocess.Popen[str]", log: Path, is_healthy: Callable[[], bool]) -> None:
        self.is_healthy = is_healthy
        self.fate = ""  # how it ended, once it has
        self._process, self._log = process, log
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def error(self, cause: str, message: str) -> TrialError:
        """The failure as far as the server's end and its log explain it."""
        self._listener.join(0.5)
        with self._log.open("rb") as file:
            file.seek(max(0, self._log.stat().st_size - _TAIL_BYTES))
            lines = [line.strip() for line in file.read().decode(errors="replace").splitlines() if line.strip()]
        memory = [line for line in lines if _OUT_OF_MEMORY.search(line)]
        telling = memory or [line for line in lines if _ERROR.search(line)]
        if self.fate:
            message, telling = f"The server {self.fate}.", telling or lines
            cause = "did_not_start" if cause == "did_not_start" else "died"
        if telling:
            message += f" Its log says: {scrub(telling[-1])[:300]}"
        return TrialError("out_of_memory" if memory else cause, scrub(message))

    def _listen(self) -> None:
        assert self._process.stdout
        self.fate = self._process.stdout.readline().strip()


def free_port() -> int:
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return int(sock.getsockname()[1])


@contextlib.contextmanager
def launched(launch: Launch, target: Target, health: str, log: Path, timeout_s: float) -> Iterator[Server]:
    endpoint = target.endpoints[0]
    url = endpoint.url(f"{endpoint.prefix}/{health.lstrip('/')}")
    with http_client(
        timeout_s=5, headers=target.headers, proxy=endpoint.proxy, ca_pem=target.ca_pem, insecure=target.insecure
    ) as client:
        is_healthy = partial(_is_healthy, client, url)
        if is_healthy():
            raise MeasurementError(f"A server already answers at {endpoint.authority}. Stop it, or use another port.")
        with _guarded(launch, log) as process:
            server, deadline = Server(process, log, is_healthy), time.monotonic() + timeout_s
            while not is_healthy():
                if server.fate:
                    raise server.error("did_not_start", "")
                if time.monotonic() > deadline:
                    raise server.error("hung", f"{health} was not healthy within startup_timeout, {timeout_s:g} s.")
                time.sleep(0.1)
            yield server


@contextlib.contextmanager
def _guarded(launch: Launch, log: Path) -> Iterator["subprocess.Popen[str]"]:
    log.parent.mkdir(exist_ok=True)
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", guardian.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=output,
            text=True,
            start_new_session=True,  # Ctrl-C is for infermeter, which then stops the server in good order
        )
    assert process.stdin
    try:
        print(json.dumps(launch._asdict()), file=process.stdin, flush=True)
        yield process
    finally:
        process.stdin.close()
        process.wait()
        with contextlib.suppress(OSError):  # servers like to print their own arguments
            draft = log.with_suffix(".part")
            with log.open(errors="replace") as lines, draft.open("w") as scrubbed:
                scrubbed.writelines(map(scrub, lines))
            draft.replace(log)


def _is_healthy(client: httpx.Client, url: str) -> bool:
    try:
        with client.stream("GET", url) as reply:
            return reply.is_success
    except httpx.HTTPError:
        return False
