"""A model fitted on a closed-loop sweep of llama.cpp predicts an open-loop run.

A shared machine can be several times slower in one run than in the next, so no time is compared across runs.
"""

import math

import pytest

LENGTHS = ("--input-tokens", 40, "--output-tokens", 8)
SWEEP = ("--concurrency", "1,2,6", "--requests", 6, *LENGTHS, "--json")
OVERLOAD = ("--rate", 100, "--arrival", "constant", "--requests", 12, "--warmup", 0, *LENGTHS, "--json")


def test_a_closed_loop_sweep_predicts_an_open_loop_run(cli, start_llama):
    llama = start_llama("--threads", 1)
    sweep = cli("run", llama.url, *SWEEP, "--out", "sweep")
    assert [point["requests"]["ok"] for point in sweep.result["points"]] == [6] * 3
    if sweep.warnings.keys() & {"client_sent_late", "client_cpu"}:
        pytest.skip("The machine is too busy for the client to keep up.")
    assert cli("fit", "sweep", "--out", "model.json", "--json").result["profile"]["max_seqs"] == 4

    # The scale: the model has the speed that the server had at one of the levels, at least.
    pairs = zip(cli("predict", "model.json", *SWEEP).result["points"], sweep.result["points"], strict=True)
    ratios = [again["metrics"]["output_tps"] / point["metrics"]["output_tps"] for again, point in pairs]
    assert min(abs(math.log(ratio)) for ratio in ratios) < math.log(1.4), ratios

    # The queue: in 3 waves the mean latency is 2/3 of the longest at any speed. With no queue it would be all of it.
    predicted, measured = cli("predict", "model.json", *OVERLOAD).point, cli("run", llama.url, *OVERLOAD).point
    assert predicted["requests"]["ok"] == measured["requests"]["ok"] == 12
    expected, found = (point["metrics"]["e2e_ms"] for point in (predicted, measured))
    assert expected["mean"] / expected["max"] == pytest.approx(found["mean"] / found["max"], abs=0.2)
    print(f"Throughput, predicted / measured: {ratios}. End to end in ms: predicted {expected}, measured {found}.")
