"""llama.cpp's embeddings, and its versions of the Responses and Messages APIs."""

import pytest

from tests.real import servers


def quickly(cli, server, *flags):
    """The tokenizer saves most of the calibration's requests."""
    return cli("run", server.url, "--tokenizer", servers.tokenizer(), "--warmup", 0, "--requests", 2, "--json", *flags)


def test_real_embeddings(cli, start_llama):
    server = start_llama("--embeddings", "--pooling", "mean")
    ran = quickly(cli, server, "--api", "embeddings", "--batch-size", "1,4", "--input-tokens", 12, "--concurrency", 2)
    for point, size in zip(ran.result["points"], (1, 4), strict=True):
        metrics = point["metrics"]
        assert (point["requests"]["ok"], metrics["total_input_tokens"]) == (2, 2 * size * 12)
        assert point["client"]["input_token_sources"] == {"server": 2}
        assert metrics["inputs_per_s"] == pytest.approx(size * metrics["request_rps"])
        assert not any(metrics.get(key) for key in ("ttft_ms", "tpot_ms", "output_tokens", "output_tps"))


@pytest.mark.parametrize("api", ["responses", "messages"])
def test_real_typed_events(cli, llama, api):
    ran = quickly(cli, llama, "--api", api, "--input-tokens", 48, "--output-tokens", 4)
    metrics = ran.point["metrics"]
    assert (ran.point["requests"]["ok"], metrics["ttft_ms"]["n"], metrics["total_input_tokens"]) == (2, 2, 2 * 48)
    assert 2 <= metrics["total_output_tokens"] <= 2 * 4
    assert ran.point["client"]["input_token_sources"] == ran.point["client"]["output_token_sources"] == {"server": 2}
