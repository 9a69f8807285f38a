import json
import wave
from pathlib import Path

import pytest

from tests.real import servers

RATE = 22_050


@pytest.fixture(scope="module")
def piper(tmp_path_factory):
    [port], folder = servers.free_ports(1), tmp_path_factory.mktemp("spoken")
    command = [servers.piper_python(), Path(__file__).with_name("piper_server.py"), port, servers.piper_voice(), folder]
    with servers.running(command, port, "/v1/models") as server:
        yield server.url, folder


def sound(path):
    with wave.open(str(path)) as file:
        return file.getframerate(), file.readframes(file.getnframes())


@pytest.mark.parametrize("flags", [(), ("--audio-format", f"pcm_s16le:{RATE}:1")], ids=["wav", "raw"])
def test_real_speech_is_measured_frame_for_frame(cli, piper, flags):
    url, folder = piper
    options = ("--requests", 2, "--warmup", 0, "--input-tokens", 16, "--save-audio", 2, "--out", "out", "--json")
    ran = cli("run", url, "--api", "speech", *options, *flags)
    made = [sound(path) for path in sorted(folder.iterdir(), key=lambda path: int(path.stem))[-2:]]
    assert [sound(cli.folder / f"out/audio/0-{number}.wav") for number in range(2)] == made

    frames, metrics = [len(samples) // 2 for _, samples in made], ran.point["metrics"]
    records = [json.loads(line) for line in (cli.folder / "out/records.jsonl").read_text().splitlines()]
    assert [record["audio"]["frames"] for record in records] == frames
    assert metrics["total_audio_frames"] == sum(frames) > 4 * RATE
    assert metrics["audio_duration_s"]["max"] == pytest.approx(max(frames) / RATE, abs=0.5 / RATE)
    assert "assumed_audio_format" not in ran.warnings
