"""MP3, FLAC and Ogg as servers stream them: with no stated length, or as one small file after another."""

import io
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from infermeter._model.audio import Pcm, load_decoder

_MAX_DECODED_BYTES = 1 << 30
_BLOCK_BYTES = 1 << 18
_OPENING = re.compile(rb"fLaC[\x00\x80]\x00\x00\x22|OggS\x00\x02|\xff[\xe2-\xfb]..\x00{9,34}(Xing|Info)", re.DOTALL)
_BITRATE_SPAN = 64  # an MP3 frame is never this many times as large as another


class Block(NamedTuple):
    start: int  # where the sound of the file that it came from starts, after any header
    end: int  # where that file ends
    pcm: Pcm
    samples: bytes


class _Overstated(io.BytesIO):
    """libsndfile guesses a bare MP3's length from its size and first frame, and reads no further than its guess."""

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        if whence == io.SEEK_END:
            return super().seek(_BITRATE_SPAN * len(self.getbuffer()) + offset)
        return super().seek(offset, whence)

    def readinto(self, buffer: Any, /) -> int:
        if self.tell() <= len(self.getbuffer()):
            return super().readinto(buffer)
        buffer[:] = bytes(len(buffer))  # it looks for a tag at the end
        self.seek(len(buffer), io.SEEK_CUR)
        return len(buffer)


def decode(data: bytes, purpose: str) -> Iterator[Block]:
    """As 16-bit samples. Raises ValueError with the reason, or InputError without the extra."""
    soundfile = load_decoder(purpose)
    first = 10 + sum(byte << 7 * (3 - at) for at, byte in enumerate(data[6:10])) if data.startswith(b"ID3") else 0
    edges = sorted({first, *(opening.start() for opening in _OPENING.finditer(data, first)), max(first, len(data))})
    buffer, total, formats = bytearray(_BLOCK_BYTES), 0, set()
    for start, end in pairwise(edges):
        file = data[start:end]
        bare_mp3 = file.startswith(b"\xff") and not _OPENING.match(file)
        try:
            with soundfile.SoundFile((_Overstated if bare_mp3 else io.BytesIO)(file)) as sound:
                sound.seekable = lambda: False  # or each read is followed by a seek, which fails on a streamed FLAC
                formats.add(pcm := Pcm(rate=sound.samplerate, channels=sound.channels))
                room, sound_start = memoryview(buffer)[: -(_BLOCK_BYTES % pcm.frame_bytes) or None], _header_bytes(file)
                if len(formats) > 1:
                    raise ValueError("its format changes midway")
                while size := sound.buffer_read_into(room, "int16") * pcm.frame_bytes:
                    if (total := total + size) > _MAX_DECODED_BYTES:
                        raise ValueError("it is more than 1 GiB of samples")
                    yield Block(start + sound_start, end, pcm, bytes(room[:size]))
        except soundfile.LibsndfileError:
            raise ValueError("it is damaged, or is not MP3, FLAC or Ogg") from None


def _header_bytes(file: bytes) -> int:
    at = 0
    if file.startswith(b"fLaC"):
        at, last = 4, False
        while not last and at < len(file):
            at, last = at + 4 + int.from_bytes(file[at + 1 : at + 4]), file[at] >= 0x80
    while file.startswith(b"OggS", at) and file[at + 6 : at + 14] == bytes(8) and at + 26 < len(file):
        at += 27 + file[at + 26] + sum(file[at + 27 : at + 27 + file[at + 26]])  # a page at sample position 0
    return at
