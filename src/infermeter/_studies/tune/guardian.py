"""Runs as a process of its own between infermeter and a server, so that the server goes even if infermeter is killed.

It reads one JSON line (command, env, stop) and starts the server. When its stdin closes, it ends the server and all
that the server started. If the server fails first, it says so on stdout.
"""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import threading

import psutil

_GRACE_S = 15
_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    order = json.loads(sys.stdin.readline())
    if sys.platform == "linux":  # orphans, such as daemons, then become our children instead of init's
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    options = {"env": os.environ | order["env"], "stdin": subprocess.DEVNULL, "stdout": sys.stderr}
    try:
        server = subprocess.Popen(order["command"], start_new_session=True, **options)
    except (OSError, ValueError) as error:
        print(f"could not be run ({error})", flush=True)
        return
    threading.Thread(target=_report_failure, args=(server,), daemon=True).start()
    with contextlib.suppress(KeyboardInterrupt):
        sys.stdin.read()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if order["stop"]:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(order["stop"], timeout=4 * _GRACE_S, **options)
    _end_descendants()


def _report_failure(server: "subprocess.Popen[bytes]") -> None:
    # A launcher such as `docker run -d` ends with 0 while its server lives on.
    if status := server.wait():
        with contextlib.suppress(OSError):
            print(f"was killed by signal {-status}" if status < 0 else f"ended with status {status}", flush=True)


def _end_descendants() -> None:
    known: set[psutil.Process] = set()  # elsewhere than on Linux, orphans drop out of the tree
    for attempt in range(5):
        known |= set(psutil.Process().children(recursive=True))
        for process in known:
            with contextlib.suppress(psutil.Error):
                process.kill() if attempt else process.terminate()
        known = set(psutil.wait_procs(list(known), timeout=_GRACE_S)[1])
        if not known and not psutil.Process().children():
            return


if __name__ == "__main__":
    main()
