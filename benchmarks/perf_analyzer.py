#!/usr/bin/env python3
"""Put `infermeter perf-analyzer` beside NVIDIA's perf_analyzer, on the Triton that `.ci/servers` installs.

Agreement: both measure a model that takes 5 ms, in turns; throughput and p50 must be within 10%.
Ceiling: each is held to one core and drives a model that does nothing, on the other cores. Since Triton may be
the limit there, the requests per second of the tool's own CPU time are given too.

    uv run python benchmarks/perf_analyzer.py
"""

import argparse
import csv
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.real import servers

TOLERANCE = 0.10
INSTANT = servers.TritonModel(
    servers.ADD.config.replace("max_batch_size: 0", "max_batch_size: 64 dynamic_batching {}"),
    servers.ADD.code.replace("time.sleep(0.005)", "pass"),
)


def measure(tool: list[str], flags: list[str]) -> dict[str, float]:
    """The CSV's one row, and `cpu_s` of the tool with all its processes."""
    with tempfile.TemporaryDirectory() as folder:
        command = [*tool, *flags, "--shape", "INPUT:1,16", "-f", "out.csv"]
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run(command, cwd=folder, check=True, timeout=120, capture_output=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        (row,) = csv.DictReader(Path(folder, "out.csv").read_text().splitlines())
    cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return {name: float(cell) for name, cell in row.items() if cell} | {"cpu_s": cpu_s}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["agreement", "ceiling"])
    options = parser.parse_args()
    tools = {
        "perf_analyzer": [str(servers.perf_analyzer())],
        "infermeter": [sys.executable, "-m", "infermeter", "perf-analyzer"],
    }
    with servers.triton(models={"instant": INSTANT}) as triton:
        ways = {"http": ["-u", triton.address], "grpc": ["-i", "grpc", "-u", triton.grpc_address]}
        agreed = options.only == "ceiling" or agreement(tools, ways, options.rounds)
        if options.only != "agreement":
            ceiling(tools, ways, options.rounds, triton)
    return 0 if agreed else 1


def agreement(tools: dict[str, list[str]], ways: dict[str, list[str]], rounds: int) -> bool:
    print("protocol  concurrency  figure             perf_analyzer  infermeter  ratio")
    ratios = []
    for way, address in ways.items():
        for level in (1, 4):
            flags = ["-m", "add", *address, "--concurrency-range", str(level), "-p", "500", "-s", "999"]
            pairs = [[measure(tool, flags) for tool in tools.values()] for _ in range(rounds)]
            for figure in ("Inferences/Second", "p50 latency"):
                theirs, ours = (statistics.median(row[figure] for row in rows) for rows in zip(*pairs, strict=True))
                ratios.append(ours / theirs)
                print(f"{way:10}{level:<13}{figure:19}{theirs:13,.0f}{ours:12,.0f}{ratios[-1]:7.2f}", flush=True)
    return all(abs(ratio - 1) <= TOLERANCE for ratio in ratios)


def ceiling(tools: dict[str, list[str]], ways: dict[str, list[str]], rounds: int, triton: servers.Triton) -> None:
    server_pid = triton.process.pid
    own, *others = sorted(os.sched_getaffinity(0))
    children = [
        pid for task in Path(f"/proc/{server_pid}/task").iterdir() for pid in (task / "children").read_text().split()
    ]
    for pid in (server_pid, *children):
        subprocess.run(["taskset", "-apc", ",".join(map(str, others)), str(pid)], check=True, capture_output=True)
    print("protocol  tool           requests/s  requests per CPU second")
    for way, address in ways.items():
        for name, tool in tools.items():
            pinned = ["taskset", "-c", str(own), *tool]
            flags = ["-m", "instant", *address, "--concurrency-range", "32", "-s", "999", "-p"]
            runs = []
            for window_ms in (200, *[1000] * rounds):  # the short run takes the cost of starting out
                before = served(triton)
                runs.append(measure(pinned, [*flags, str(window_ms)]) | {"requests": served(triton) - before})
            short, best = runs[0], max(runs[1:], key=lambda run: run["Inferences/Second"])
            per_cpu_s = (best["requests"] - short["requests"]) / (best["cpu_s"] - short["cpu_s"])
            print(f"{way:10}{name:15}{best['Inferences/Second']:10,.0f}{per_cpu_s:25,.0f}", flush=True)


def served(triton: servers.Triton) -> int:
    return json.loads(triton.get("/v2/models/instant/stats"))["model_stats"][0]["inference_count"]


if __name__ == "__main__":
    sys.exit(main())
