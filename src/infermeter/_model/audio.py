"""Formats of sound, and the sound that passes between the other parts."""

import re
import struct
from types import ModuleType
from typing import NamedTuple

from msgspec import Struct

from infermeter._model.errors import InputError, import_extra, unknown

MAX_RATE = 768_000
MAX_CHANNELS = 64
COMPRESSED = ("mp3", "flac", "opus", "ogg")
# By FFmpeg's names: WAV's format tag, and bytes per sample.
ENCODINGS = {
    "pcm_s16le": (1, 2),
    "pcm_s24le": (1, 3),
    "pcm_s32le": (1, 4),
    "pcm_u8": (1, 1),
    "pcm_f32le": (3, 4),
    "pcm_f64le": (3, 8),
    "pcm_alaw": (6, 1),
    "pcm_mulaw": (7, 1),
}
_UNKNOWN_SIZE = 0xFFFFFFFF


class Pcm(NamedTuple):
    """Uncompressed samples. The defaults are OpenAI's, and are assumed where nothing states a format."""

    encoding: str = "pcm_s16le"
    rate: int = 24_000
    channels: int = 1

    @property
    def frame_bytes(self) -> int:
        return ENCODINGS[self.encoding][1] * self.channels

    @property
    def plausible(self) -> bool:
        return self.encoding in ENCODINGS and 1000 <= self.rate <= MAX_RATE and 1 <= self.channels <= MAX_CHANNELS

    def wav_header(self, size: int | None = None) -> bytes:
        """For `size` bytes of samples, or for a stream that cannot know."""
        (tag, width), frame = ENCODINGS[self.encoding], self.frame_bytes
        whole, data = (_UNKNOWN_SIZE, _UNKNOWN_SIZE) if size is None else (36 + size + size % 2, size)
        layout = struct.pack("<IHHIIHH", 16, tag, self.channels, self.rate, self.rate * frame, frame, 8 * width)
        return b"RIFF%bWAVEfmt %bdata%b" % (struct.pack("<I", whole), layout, struct.pack("<I", data))

    def wav(self, samples: bytes) -> bytes:
        return self.wav_header(len(samples)) + samples + bytes(len(samples) % 2)


class Clip(NamedTuple):
    """A sound file to send."""

    data: bytes
    kind: str  # the file name's ending, such as wav
    seconds: float


class Compressed(Struct):
    """A compressed reply, as a worker hands it to the parent process."""

    pieces: list[bytes] = []
    at_us: list[int] = []


def parse_audio_format(text: str) -> Pcm | str:
    """Raw samples, or the name of a kind of file."""
    name, *numbers = [part.strip() for part in text.lower().split(":")]
    if name in ("wav", *COMPRESSED):
        if numbers:
            raise InputError(f"--audio-format {name} takes no rate or channels: the file states them.")
        if name != "wav":
            load_decoder(f"--audio-format {name}")
        return name
    encoding = "pcm_s16le" if name in ("pcm", "pcm16") else name if name.startswith("pcm_") else f"pcm_{name}"
    if encoding not in ENCODINGS:
        raise unknown("--audio-format", name, ["wav", *COMPRESSED, *ENCODINGS])
    if len(numbers) in (1, 2) and all(re.fullmatch(r"[0-9]{1,9}", number) for number in numbers):
        pcm = Pcm(encoding, int(numbers[0]), int(numbers[1]) if numbers[1:] else 1)
        if pcm.plausible:
            return pcm
    raise InputError(
        f"--audio-format {text} needs a rate in Hz (1000 to {MAX_RATE}) and channels (1 to {MAX_CHANNELS}), "
        f"such as {encoding}:24000:1."
    )


def load_decoder(purpose: str) -> ModuleType:
    return import_extra("soundfile", "audio", purpose)
