def test_a_sweep_finds_llama_cpps_four_slots(llama, cli):
    ran = cli("run", llama.url, "--burst", "2,8,12", "--input-tokens", 40, "--output-tokens", 32, "--json")
    assert ran.status == 0, ran.stderr
    servers = [point["server"] for point in ran.result["points"]]
    assert [server["peak_running"] for server in servers] == [2, 4, 4]
    assert [server["peak_waiting"] for server in servers] == [0, 4, 8]
    assert "foreign_traffic" not in ran.warnings
    assert any("at most 4 ran" in note["message"] or "limit of 4" in note["message"] for note in ran.result["findings"])
