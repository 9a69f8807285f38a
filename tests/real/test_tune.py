import json
import signal

import psutil

from tests.mock import wait_until
from tests.real import servers

# Notes each launch. The fourth waits while `hold` exists, so that the study cannot end before it is interrupted.
LAUNCHER = 'echo $$ >> pids; while [ -e hold ] && [ $(wc -l < pids) = 4 ]; do sleep 0.1; done; exec "$0" "$@"'


def test_a_study_of_llama_cpp_with_a_failure_an_interruption_and_a_resume(cli):
    program = ["sh", "-c", LAUNCHER, str(servers.llama_binary())]
    engine = {"preset": "llama.cpp", "program": program, "args": ["-c", 2048, "-t", 1]}
    study = {
        "model": str(servers.gguf()),
        "engines": [engine | {"space": {"serving_capacity": [1, 2], "batched_tokens": [32, 256]}}],
        "run": {"concurrency": 2, "requests": 2, "warmup": 0, "no_probe": True},
        "cohorts": {"short": {"input_tokens": 8, "output_tokens": 8}, "long": {"input_tokens": 64, "output_tokens": 4}},
    }
    study["engines"].insert(0, engine | {"name": "too many", "space": {"serving_capacity": [100_000]}})
    (cli.folder / "study.yaml").write_text(json.dumps(study))
    (cli.folder / "hold").touch()
    process = cli.start("tune", "study.yaml", "--out", "r")
    wait_until((cli.folder / "r/measurements/2.json").exists, 200)
    process.send_signal(signal.SIGINT)
    assert cli.wait(process).status == 130
    pids = (cli.folder / "pids").read_text().split()
    assert len(pids) >= 3 and not any(psutil.pid_exists(int(pid)) for pid in pids)
    (cli.folder / "hold").unlink()

    ran = cli("tune", "study.yaml", "--out", "r", "--resume", "--json")
    points, (failed,) = ran.result["points"], ran.result["study"]["failed"]
    assert (ran.status, failed["config"]["serving_capacity"], "Trial 2 " in ran.stderr) == (0, 100_000, False)
    assert [(point["cohort"], point["requests"]["ok"]) for point in points] == [("short", 2), ("long", 2)] * 4
    # The peak is unknown where all the work fell between two scrapes.
    assert all((point["server"]["peak_running"] or 0) <= point["config"]["serving_capacity"] for point in points)
    assert {point["server"]["engine"] for point in points} == {"llama.cpp"}
    sound = {point["cohort"] for point in points if point["valid"]}
    assert {point["cohort"] for point in points if point["pareto"]} == sound
    assert ["--parallel" in found["command"] for found in ran.result["study"]["recommended"]] == [True] * len(sound)
