"""A model fitted on a closed-loop sweep of llama.cpp predicts an open-loop run."""

import pytest

LENGTHS = ("--input-tokens", 40, "--output-tokens", 12)
# A shared machine can be several times slower in one run than in the next, so only the magnitude is asserted.
FACTOR = 10


def test_a_closed_loop_sweep_predicts_an_open_loop_run(cli, start_llama):
    llama = start_llama("--threads", 1)
    sweep = cli("run", llama.url, "--concurrency", "1,2,6", "--requests", 8, *LENGTHS, "--out", "sweep", "--json")
    assert [point["requests"]["ok"] for point in sweep.result["points"]] == [8] * 3
    if sweep.warnings.keys() & {"client_sent_late", "client_cpu"}:
        pytest.skip("The machine is too busy for the client to keep up.")
    model = cli("fit", "sweep", "--out", "model.json", "--json").result
    assert model["profile"]["max_seqs"] == 4

    rate = round(0.5 * sweep.result["points"][-1]["metrics"]["request_rps"], 2)
    load = ("--rate", rate, "--requests", 8, "--arrival", "constant", *LENGTHS, "--json")
    predicted, measured = cli("predict", "model.json", *load).point, cli("run", llama.url, *load).point
    assert predicted["requests"]["ok"] == measured["requests"]["ok"] == 8
    for metric in ("ttft_ms", "tpot_ms", "e2e_ms"):
        ratio = predicted["metrics"][metric]["p50"] / measured["metrics"][metric]["p50"]
        print(f"{metric}.p50 at {rate} requests/s: predicted / measured = {ratio:.2f}")
        assert metric == "ttft_ms" or 1 / FACTOR < ratio < FACTOR
