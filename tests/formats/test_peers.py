"""Each tool's figures land under the key of the same definition."""

import json
import math

import pytest

from infermeter._model.load import Load
from tests.formats.conftest import codes, vllm_run


@pytest.mark.parametrize(
    ("changes", "load"),
    [
        ({}, Load(shape="concurrency", level=2)),
        ({"max_concurrency": None}, Load(shape="burst", level=10)),
        ({"request_rate": 4.0}, Load(shape="rate", level=4, arrival="poisson", max_in_flight=2)),
        ({"request_rate": 4, "burstiness": math.inf}, Load(shape="rate", level=4, arrival="constant", max_in_flight=2)),
        ({"request_rate": None, "max_concurrency": None}, Load(shape="concurrency", level=None)),
        ({"ramp_up_strategy": "linear"}, Load(shape="rate", level=None, max_in_flight=2)),
    ],
)
def test_vllm_load(imported, changes, load):
    assert imported(vllm_run(**changes)).points[0].load == load


def test_vllm_figures(imported):
    (point,) = imported(vllm_run(num_prompts=12, max_concurrent_requests=5, request_goodput=1.2)).points
    assert point.metrics["ttft_ms"] == {"mean": 40, "p50": 38, "p99.9": 70}
    assert [point.figure(key) for key in ("input_tokens.mean", "total_tps", "decode_tps.p50")] == [100, 300, 50]
    assert (point.requests.failed, point.errors, point.slo.attainment) == (2, {"not_stated": 2}, pytest.approx(0.5))
    assert point.figure("peak_concurrency") is None  # vLLM's peak is another thing
    assert point.valid is None


def test_vllm_details_leave_failed_requests_out(imported):
    details = {"ttfts": [0.1, 0, 0.3], "itls": [[0.01, 0.03], [], [0.04]], "output_lens": [3, 0, 2]}
    run = vllm_run(num_prompts=3, completed=2, errors=["", "Too Many Requests", ""], **details)
    (point,) = imported(run).points
    assert point.figure("e2e_ms.mean") == pytest.approx(240)
    assert point.figure("tpot_ms.min") == pytest.approx(20)
    assert point.errors == {"http_429": 1}


@pytest.mark.parametrize(("backend", "underrun"), [("openai-audio-speech", 0), ("openai-chat-omni", None)])
def test_a_zero_that_was_never_measured_is_null(imported, backend, underrun):
    zeros = {"total_output_tokens": 0, "output_throughput": 0.0, "mean_itl_ms": 0.0, "mean_audio_underrun_s": 0.0}
    (point,) = imported(vllm_run(backend=backend, mean_audio_rtf=0.3, rtfx=0.0, **zeros)).points
    assert not point.metrics.keys() & {"output_tps", "output_tokens", "itl_ms", "ttft_ms", "audio_throughput"}
    assert (point.figure("audio_rtf.mean"), point.figure("audio_underrun_s.mean")) == (0.3, underrun)


def test_sglang_keeps_settings_but_no_key(imported):
    run = vllm_run(total_output_tokens_retokenized=500, request_rate=math.inf, median_e2e_latency_ms=900.0)
    run |= {"dataset_name": "random", "random_input_len": 200, "random_output_len": 100, "random_range_ratio": 0.0}
    result = imported(run | {"server_info": {"tp_size": 2, "api_key": "sk-made-up", "model_path": "q"}})
    assert result.points[0].figure("e2e_ms.p50") == 900
    assert result.points[0].workload == {"input_tokens": "1..200", "output_tokens": "1..100"}
    assert (result.target["model"], result.target["settings"]["tp_size"]) == ("q", 2)
    assert "sk-made-up" not in json.dumps(result.to_dict())


def aiperf_run(**changes):
    def stats(unit, mean):
        return {"unit": unit, "avg": mean}

    return {
        "request_count": stats("requests", 10),
        "request_latency": stats("sec", 0.5),
        "time_to_first_token": stats("ms", 100),
        "inter_token_latency": stats("ms", 40),
        "inter_chunk_latency": stats("ms", 80),
        "input_sequence_length": stats("tokens", 29),
        "output_sequence_length": stats("tokens", 11),
        "total_token_throughput": stats("tokens/sec", 400),
        "error_summary": [],
        "input_config": {"phases": [{"kind": "warmup", "concurrency": 9}, {"type": "constant", "rate": 2.5}]},
        "run_info": {"cli_command": "aiperf profile --api-key sk-made-up"},
    } | changes


def test_aiperf_inter_token_latency_is_tpot(imported):
    result = imported(aiperf_run())
    (point,) = result.points
    assert [point.figure(f"{key}_ms.mean") for key in ("tpot", "itl", "e2e")] == [40, 80, 500]
    assert (point.load, point.requests.failed) == (Load(shape="rate", level=2.5, arrival="constant"), 0)
    assert "sk-made-up" not in json.dumps(result.to_dict())


def test_aiperf_lengths_are_the_servers_where_it_counted(imported):
    result = imported(aiperf_run(usage_prompt_tokens={"unit": "tokens", "avg": 49}))
    assert [result.points[0].figure(key) for key in ("input_tokens.mean", "total_tps")] == [49, 600]
    assert "token_counts_differ" in codes(result)


def test_a_reply_that_came_whole_has_no_ttft(imported):
    (point,) = imported(aiperf_run(time_to_first_token={"unit": "ms", "avg": 500})).points
    assert not point.metrics.keys() & {"ttft_ms", "tpot_ms", "itl_ms"}


def test_aiperf_csv_with_three_tables(imported):
    text = (
        'Metric,avg,p50,p99\nRequest Latency (ms),"1,500.25",900.00,"2,000.00"\n'
        "Inter Token Latency (ms),8.50,8.00,N/A\n"
        '\nMetric,Value\nRequest Throughput (per sec),2.00\nRequest Count (count),"1,200.00"\n'
        "\nEndpoint,GPU_Index,GPU_Name,Metric,avg,p50,p99\nhost,0,X,Power (W),1,2,3\n"
    )
    (point,) = imported(text, name="m-openai-chat-concurrency16/profile").points
    assert point.metrics["e2e_ms"] == {"mean": 1500.25, "p50": 900, "p99": 2000}
    assert (point.metrics["tpot_ms"], point.requests.ok, point.load.level) == ({"mean": 8.5, "p50": 8}, 1200, 16)
    assert "no_level" in codes(imported(text))


def test_guidellm_has_a_point_per_benchmark(imported):
    def benchmark(strategy):
        means = {"request_latency": 0.5, "inter_token_latency_ms": 10, "time_per_output_token_ms": 16}
        metrics = {key: {"successful": {"mean": n, "percentiles": {"p999": 2 * n}}} for key, n in means.items()}
        totals = {"successful": 8, "errored": 1, "incomplete": 2}
        return {"config": {"strategy": strategy}, "metrics": metrics | {"request_totals": totals}}

    strategies = [{"type_": "synchronous"}, {"type_": "poisson", "rate": 3.0}]
    first, second = imported({"benchmarks": list(map(benchmark, strategies))}).points
    assert (str(first.load), str(second.load)) == ("concurrency 1", "rate 3")
    assert (first.metrics["tpot_ms"], first.figure("e2e_ms.mean")) == ({"mean": 10, "p99.9": 20}, 500)
    assert (first.requests.sent, first.requests.cancelled) == (11, 2)


def test_inference_perf_is_in_seconds(imported):
    latency = {"time_per_output_token": {"median": 0.01}, "normalized_time_per_output_token": {"mean": 0.016}}
    document = {
        "load_summary": {"requested_rate": 40.0, "concurrency": 4, "schedule_delay": {"mean": 0.6}},
        "successes": {"count": 5, "latency": latency, "prompt_tokens": {"total": 50, "cached": 0, "mean": 10}},
        "failures": {"count": 1, "by_label": {"503 - Service Unavailable": {"count": 1}}},
    }
    (point,) = imported(document).points
    assert (str(point.load), point.metrics["tpot_ms"], point.errors) == ("concurrency 4", {"p50": 10}, {"http_503": 1})
    assert not point.metrics.keys() & {"cached_share", "send_lag_ms"}


def test_llmperf_inter_token_latency_is_not_tpot(imported):
    good = {"ttft_s": 1.0, "end_to_end_latency_s": 3.0, "number_output_tokens": 101, "inter_token_latency_s": 0.0297}
    summary = {f"results_{key}_mean": value for key, value in good.items()}
    summary |= {"results_num_requests_started": 2, "results_num_completed_requests": 1, "results_number_errors": 1}
    summary |= {"results_error_code_frequency": "{429.0: 1}"}
    failed = dict.fromkeys(good, 0) | {"error_code": 429}
    for document in (summary, [good, failed]):
        (point,) = imported(document).points
        assert (point.figure("tpot_ms.mean"), point.figure("ttft_ms.mean")) == (20, 1000)
        assert point.errors == {"http_429": 1}


@pytest.mark.parametrize("delimiter", ",;")
def test_perf_analyzer_counts_samples_and_microseconds(imported, delimiter):
    text = (
        "Concurrency,Inferences/Second,Client Send,Network+Server Send/Recv,Server Queue,Client Recv,p50 latency\n"
        "2,800.125,100,900,9000,0,9900\n1,795.125,100,900,4000,0,4900\n"
    )
    first, second = imported(text.replace(",", delimiter)).points
    assert (first.load.level, first.metrics["e2e_ms"]) == (1, {"p50": 4.9, "mean": 5})
    assert (second.figure("inputs_per_s"), second.figure("request_rps")) == (800.125, 800.125 / 4)
    assert (second.server["mean_queue_ms"], second.requests.ok) == (9, None)


def test_perf_analyzer_has_one_batch_size_even_where_the_server_falls_behind(imported):
    result = imported("Request Rate,Inferences/Second,p50 latency\n10,40,900\n100,120,90000\n")
    assert [point.figure("request_rps") for point in result.points] == [10, 30]


def test_the_errors_that_vllm_bench_saves_keep_their_class(imported):
    run = vllm_run(num_prompts=2, completed=1, errors=["", "http_503: busy"])
    assert imported(run).points[0].errors == {"http_503": 1}
