"""`run` against llama.cpp, checked against the server's own counters."""

import re

import pytest

from tests.real import servers


def counters(server):
    return {name: float(value) for name, value in re.findall(r"(?m)^llamacpp:(\w+) (\S+)$", server.get("/metrics"))}


@pytest.mark.parametrize("api", ["chat", "completions"])
def test_counts_and_time_per_token_are_the_servers_own(cli, llama, api):
    flags = ("--api", api, "--model", servers.LLAMA_MODEL, "--no-probe", "--warmup", 0, "--json")
    lengths = ("--input-tokens", 24, "--output-tokens", 128, "--extra-body", '{"cache_prompt": false}')
    before = counters(llama)
    point = cli("run", llama.address, *flags, *lengths, "--requests", 3).point
    gained = {name: value - before[name] for name, value in counters(llama).items()}
    figures = point["metrics"]
    assert (point["requests"]["ok"], point["errors"]) == (3, {})
    assert figures["total_output_tokens"] == gained["tokens_predicted_total"] == 3 * 128
    assert figures["total_input_tokens"] == gained["prompt_tokens_total"]
    # The server's clock runs from the first token to the last, and it divides by all the tokens.
    server_tpot_ms = 1000 * gained["tokens_predicted_seconds_total"] / gained["tokens_predicted_total"]
    print(f"TPOT {figures['tpot_ms']['mean']:.2f} ms; the server says {server_tpot_ms:.2f} ms")
    assert figures["tpot_ms"]["mean"] == pytest.approx(server_tpot_ms, rel=0.05)


def test_the_probe_finds_its_dialect_and_a_closed_loop_loses_no_request(cli, llama):
    ran = cli(
        "run", llama.address, "--concurrency", 4, "--requests", 16, "--input-tokens", 48, "--output-tokens", 8, "--json"
    )
    target, figures = ran.result["target"], ran.point["metrics"]
    assert (ran.status, ran.point["requests"]["ok"], target["model"]) == (0, 16, servers.LLAMA_MODEL)
    assert target["fields"] == dict.fromkeys(
        ("max_tokens", "max_completion_tokens", "stream_options", "ignore_eos"), "honoured"
    )
    assert (figures["output_tokens"]["min"], figures["input_tokens"]["mean"]) == (8, pytest.approx(48, rel=0.02))
