"""What the workers leave to the parent process: decoding compressed replies, and saving replies as WAV files."""

import io
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path

import msgspec

from infermeter._model.audio import Compressed, Pcm, load_decoder
from infermeter._model.errors import InputError
from infermeter._model.record import Record
from infermeter._model.target import Target

_BLOCK_FRAMES = 1 << 16
_MAX_DECODED_BYTES = 1 << 30


def settle(record: Record, kept: bytes, target: Target, folder: Path) -> None:
    """`kept` is a WAV file to save, or the reply's compressed files. Raises OSError if the disk refuses."""
    save = (
        record.index >= 0 and (record.index if record.conversation is None else record.conversation) < target.save_audio
    )
    if not kept.startswith(b"RIFF"):
        try:
            kept = _decode(record, msgspec.msgpack.decode(kept, type=list[Compressed]), target.max_event_bytes * save)
        except (RuntimeError, ValueError, InputError) as error:
            record.status, record.error, record.audio = "failed", "bad_audio", None
            record.message = f"The audio cannot be decoded: {getattr(error, 'error_string', error)}"
            return
    if save:
        (folder / "audio").mkdir(exist_ok=True)
        (folder / "audio" / f"{record.measurement}-{record.index}.wav").write_bytes(kept)


def _decode(record: Record, files: list[Compressed], keep_bytes: int) -> bytes:
    """Fills in the record's audio, and returns up to about `keep_bytes` of it as a WAV file."""
    soundfile, audio = load_decoder("Compressed audio"), record.audio
    assert audio
    samples, formats, underrun_us = bytearray(), set(), 0
    for file in files:
        data, before = b"".join(file.pieces), audio.frames
        with soundfile.SoundFile(io.BytesIO(data)) as sound:
            formats.add(pcm := Pcm(rate=sound.samplerate, channels=sound.channels))
            # A streamed file's header cannot know its length, so the frames are counted.
            while block := bytes(sound.buffer_read(_BLOCK_FRAMES, "int16")):
                audio.frames += len(block) // pcm.frame_bytes
                samples += block if len(samples) < keep_bytes else b""
                if audio.frames * pcm.frame_bytes > _MAX_DECODED_BYTES:
                    raise ValueError("it is more than 1 GiB of samples.")
        if audio.frames > before:
            place = bisect_right(list(accumulate(map(len, file.pieces))), _header_bytes(data))
            start_us = file.at_us[min(place, len(file.at_us) - 1)]
            audio.first_us, audio.last_us = audio.first_us if before else start_us, file.at_us[-1]
            underrun_us = max(underrun_us, start_us - audio.first_us - before * 10**6 // pcm.rate)
    if not audio.frames or len(formats) > 1:
        raise ValueError("its format changes midway." if audio.frames else "it holds no samples.")
    audio.rate = pcm.rate
    # Within one file, how much sound each piece held stays unknown.
    audio.underrun_us = underrun_us if all(file.at_us[0] == file.at_us[-1] for file in files) else None
    return pcm.wav(bytes(samples))


def _header_bytes(data: bytes) -> int:
    """Where the sound itself starts."""
    at = 0
    if data.startswith(b"ID3"):
        at = 10 + sum(byte << 7 * (3 - place) for place, byte in enumerate(data[6:10]))
    if data.startswith(b"fLaC", at):
        at, last = at + 4, False
        while not last and at < len(data):
            at, last = at + 4 + int.from_bytes(data[at + 1 : at + 4]), data[at] >= 0x80
    while data.startswith(b"OggS", at) and data[at + 6 : at + 14] == bytes(8) and at + 26 < len(data):
        at += 27 + data[at + 26] + sum(data[at + 27 : at + 27 + data[at + 26]])  # a page at sample position 0
    return at
