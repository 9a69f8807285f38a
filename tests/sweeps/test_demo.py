import json

from infermeter._cli.demo import main


def test_the_demo_sweeps_diagnoses_and_saves(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("infermeter._studies.demo._LEVELS", (8, 16))
    monkeypatch.setattr("infermeter._studies.demo._LONGEST_S", 0)
    monkeypatch.setattr("infermeter._metrics.point.client_faults", lambda *_: ())
    status = main(output={"out": tmp_path / "tried", "json": True})
    result = json.loads(capfd.readouterr().out)
    assert (result["kind"], result["complete"]) == ("simulated", True)
    assert [(point["load"]["level"], point["server"]["peak_running"]) for point in result["points"]] == [
        (8, 8),
        (16, 8),
    ]
    assert (status, result["findings"][0]["code"] in ("capacity", "no_capacity")) == (0, True)
    assert (tmp_path / "tried" / "report.html").exists()
