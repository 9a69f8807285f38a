#!/usr/bin/env python3
"""Install infermeter as a user would, run its demo, and compare its weight with AIPerf's. Needs uv and git.

    benchmarks/install.py --peers DIR

One fresh environment outside the checkout gets a wheel of the working tree, and another the last commit by its git
URL. DIR is what `benchmarks/peers DIR aiperf` made. Both tools are byte-compiled, as pip would leave them.
Exits with 1 if a demo fails, the install is over a third of AIPerf's size, or `--help` takes over a fifth of its time.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
MAX_SIZE_RATIO, MAX_HELP_RATIO = 1 / 3, 1 / 5


def run(*command: str | Path, cwd: Path) -> float:
    """Give the seconds that the command took, or exit with its output."""
    # Nothing may lead back to the checkout, or a file missing from the wheel would go unnoticed.
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    start = time.perf_counter()
    done = subprocess.run(command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=600)
    if done.returncode:
        output = (done.stdout + done.stderr).decode(errors="replace")
        sys.exit(f"{' '.join(map(str, command))} exited with {done.returncode}:\n{output}")
    return time.perf_counter() - start


def install(source: str | Path, venv: Path) -> Path:
    run("uv", "venv", "--python", sys.executable, venv, cwd=venv.parent)
    run("uv", "pip", "install", "--compile-bytecode", "--python", venv, source, cwd=venv.parent)
    return venv / "bin/infermeter"


def size_mb(program: Path) -> float:
    """The size of the environment that a program is in."""
    files = (Path(folder, name) for folder, _, names in os.walk(program.parent.parent) for name in names)
    return sum(file.lstat().st_size for file in files) / 1e6


def help_s(programs: dict[str, Path], repeats: int, cwd: Path) -> dict[str, float]:
    """Median times. The programs take turns, so that a busy spell slows them alike; the first round warms up."""
    rounds = [{name: run(path, "--help", cwd=cwd) for name, path in programs.items()} for _ in range(repeats + 1)]
    return {name: statistics.median(times[name] for times in rounds[1:]) for name in programs}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peers", type=Path, required=True, metavar="DIR")
    parser.add_argument("--repeats", type=int, default=9, help="timings of each --help")
    options = parser.parse_args()
    aiperf = options.peers.resolve() / "aiperf/bin/aiperf"
    if not aiperf.exists():
        parser.error(f"{aiperf} is missing: run `benchmarks/peers {options.peers} aiperf`")
    if options.repeats < 1:
        parser.error("--repeats must be 1 or more")

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        run(
            "uv", "build", "--out-dir", folder / "dist", CHECKOUT, cwd=folder
        )  # by way of the sdist, which tests it too
        [wheel] = (folder / "dist").glob("*.whl")
        ours = {"wheel": install(wheel, folder / "wheel"), "git": install(f"git+{CHECKOUT.as_uri()}", folder / "git")}
        for name, program in ours.items():
            print(f"{name}: demo ran in {run(program, 'demo', cwd=folder):.1f} s", flush=True)
        programs = {"aiperf": aiperf, **ours}
        sizes = {name: size_mb(program) for name, program in programs.items()}
        times = help_s(programs, options.repeats, folder)

    met = True
    print("\ninstall   size MB  of AIPerf  --help ms  of AIPerf")
    for name in programs:
        size_ratio, help_ratio = sizes[name] / sizes["aiperf"], times[name] / times["aiperf"]
        print(f"{name:8}{sizes[name]:9.0f}{size_ratio:11.3f}{1e3 * times[name]:11.0f}{help_ratio:11.3f}")
        if name in ours and (size_ratio > MAX_SIZE_RATIO or help_ratio > MAX_HELP_RATIO):
            met = False
    print(f"{'limit':17}{MAX_SIZE_RATIO:11.3f}{MAX_HELP_RATIO:22.3f}  {'met' if met else 'MISSED'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
