from tests.real import servers


def test_a_sweep_finds_llama_cpps_four_slots(start_llama, cli):
    server = start_llama("--threads", 1)  # two threads stall each other on a busy machine
    lengths = ["--input-tokens", 40, "--output-tokens", 16, "--tokenizer", servers.tokenizer()]
    ran = cli("run", server.url, "--burst", "2,6,8", *lengths, "--warmup", 0, "--json")
    assert ran.status == 0, ran.stderr
    peaks = [(point["server"]["peak_running"], point["server"]["peak_waiting"]) for point in ran.result["points"]]
    assert peaks == [(2, 0), (4, 2), (4, 4)]
    assert "foreign_traffic" not in ran.warnings
    assert any("at most 4 ran" in note["message"] or "limit of 4" in note["message"] for note in ran.result["findings"])
