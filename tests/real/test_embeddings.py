"""llama.cpp's embeddings, and its versions of the Responses and Messages APIs."""

import pytest

ONE_THREAD = ("--threads", 1)  # two spin against each other on a busy machine


def test_real_embeddings(cli, start_llama):
    server = start_llama("--embeddings", "--pooling", "mean", *ONE_THREAD)
    options = ("--batch-size", "1,4", "--input-tokens", 24, "--requests", 4, "--concurrency", 2, "--json")
    points = cli("run", server.url, "--api", "embeddings", *options).result["points"]
    for point, size in zip(points, (1, 4), strict=True):
        metrics = point["metrics"]
        assert (point["requests"]["ok"], metrics["total_input_tokens"]) == (4, 4 * size * 24)
        assert metrics["inputs_per_s"] == pytest.approx(size * metrics["request_rps"])
        assert not any(metrics.get(key) for key in ("ttft_ms", "tpot_ms", "output_tokens", "output_tps"))


@pytest.mark.parametrize("api", ["responses", "messages"])
def test_real_typed_events(cli, start_llama, api):
    llama = start_llama(*ONE_THREAD)
    ran = cli("run", llama.url, "--api", api, "--input-tokens", 64, "--output-tokens", 4, "--requests", 3, "--json")
    metrics = ran.point["metrics"]
    assert (ran.point["requests"]["ok"], metrics["ttft_ms"]["n"], metrics["total_input_tokens"]) == (3, 3, 3 * 64)
    assert 3 <= metrics["total_output_tokens"] <= 3 * 4
    assert "estimated_tokens" not in ran.warnings
