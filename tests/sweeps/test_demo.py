def test_the_demo_sweeps_diagnoses_and_saves(cli):
    ran = cli("demo", "--json", "--out", "tried")
    result = ran.result
    assert (ran.status, result["kind"], result["complete"]) == (0, "simulated", True)
    assert {2, 4, 8, 16, 32} <= {point["load"]["level"] for point in result["points"]}
    assert max(point["server"]["peak_running"] for point in result["points"]) == 8
    assert result["findings"][0]["code"] in ("capacity", "no_capacity")
    assert (cli.folder / "tried" / "report.html").exists()
