"""Runs the simulated server until it is stopped."""

import asyncio
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable

from infermeter._model.errors import InputError
from infermeter._model.profile import Profile
from infermeter._server.engine import Engine
from infermeter._server.http import Connection
from infermeter._server.routes import answer

_BACKLOG = 4096


def serve(profile: Profile, models: list[str], host: str, port: int, on_ready: Callable[[str], None]) -> None:
    """`on_ready` is given the URL once the port is open."""
    if sys.platform != "win32":
        import resource

        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.run(_listen(profile, models, host, port, on_ready))


def exit_when_stdin_closes() -> None:
    """A parent's end of the pipe closes however that parent dies."""

    def watch() -> None:
        while os.read(0, 4096):
            pass
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


async def _listen(profile: Profile, models: list[str], host: str, port: int, on_ready: Callable[[str], None]) -> None:
    handler = functools.partial(answer, engine=Engine(profile, models))
    loop = asyncio.get_running_loop()
    try:
        server = await loop.create_server(lambda: Connection(handler), host, port, backlog=_BACKLOG)
    except (OSError, OverflowError, UnicodeError) as error:
        raise InputError(f"Cannot listen on {host}:{port}: {error}. Change --host or --port; 0 picks a port.") from None
    address, port = server.sockets[0].getsockname()[:2]
    on_ready(f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}")
    await loop.create_future()
