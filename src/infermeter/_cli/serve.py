"""The `serve` command."""

import sys
from typing import Annotated

from cyclopts import Parameter

from infermeter._model.profile import Profile, ProfileFlags, parse_profile


def main(
    *,
    port: int = 8000,
    host: str = "127.0.0.1",
    model: list[str] | None = None,
    server: Annotated[ProfileFlags | None, Parameter(name="*", group="Server")] = None,
    until_stdin_closes: Annotated[bool, Parameter(show=False)] = False,
) -> int:
    """Run a simulated inference server, with no GPU. Its URL is printed on stdout.

    Parameters
    ----------
    port
        0 picks a free one.
    host
        The address to listen on.
    model
        The model's name (default: simulated). Repeatable.
    """
    from infermeter._server.serve import exit_when_stdin_closes, serve

    played = parse_profile(server or {}, Profile())

    def announce(url: str) -> None:
        print(url, flush=True)
        print(f"Simulated server is ready. Measure it with: infermeter run {url}", file=sys.stderr)

    if until_stdin_closes:
        exit_when_stdin_closes()
    serve(played, model or ["simulated"], host, port, announce)
    return 0
