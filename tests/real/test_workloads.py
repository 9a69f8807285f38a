"""Synthetic prompts and shared prefixes on llama.cpp."""

import pytest

from tests.real import servers

SHORT = ("--output-tokens", 2, "--requests", 4, "--json")


@pytest.mark.parametrize("with_tokenizer", [True, False])
def test_the_server_counts_the_length_asked_for(cli, llama, with_tokenizer):
    flags = ("--tokenizer", servers.tokenizer()) if with_tokenizer else ("--api", "completions")
    counted = cli("run", llama.url, "--input-tokens", 77, *SHORT, *flags).point["metrics"]["input_tokens"]
    assert (counted["min"], counted["max"]) == (77, 77)


def test_a_shared_prefix_is_cached_and_quicker_and_nothing_else_is(cli, llama):
    flags = ("--input-tokens", 320, "--prefix-tokens", "0,256", "--tokenizer", servers.tokenizer())
    ran = cli("run", llama.url, *flags, *SHORT)
    plain, shared = (point["metrics"] for point in ran.result["points"])
    template = ran.result["workload"]["workloads"][0]["calibration"]["overhead"]
    assert plain["cached_share"] * 320 <= template
    assert shared["intended_cached_share"] == 0.8
    assert 256 <= shared["cached_share"] * 320 <= 256 + template
    assert shared["ttft_ms"]["min"] < plain["ttft_ms"]["min"]  # a seventh of the work
