"""Tensor models behind the KServe v2 protocol: what to send them, and what they say of themselves."""

import re
from collections.abc import Iterable, Mapping
from itertools import product
from math import prod
from pathlib import PurePath
from typing import Any, TypedDict

from msgspec import Struct

from infermeter._model.errors import InputError
from infermeter._model.units import MAX_LEVELS, parse_count, parse_levels

MAX_SEQUENCE_LENGTH = 100_000
SIMULATED_SERVER = "infermeter-simulated"  # how our own server names itself
Shape = tuple[int, ...]
# The NumPy type of each datatype's raw elements. BF16 is the upper half of an FP32; BYTES has no fixed size.
NUMPY_TYPES = {
    "BOOL": "?",
    **{f"INT{bits}": f"<i{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": f"<u{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    "BF16": "<u2",
}
_SHAPE = re.compile(r"(.+?):\s*\[?([\d\s,:|*xX-]*)\]?")


class TensorFlags(TypedDict, total=False):
    shape: list[str]
    """KServe: an input's shape without the batch dimension, as INPUT:3,224,224. Repeatable. Several shapes for one
    input sweep, as does a dimension written 16|128 or 16:128:x2."""
    input_data: str
    """KServe: random (default), zero, a folder with a raw or .npy file per input, or perf_analyzer's JSON."""
    sequence_length: int
    """KServe: requests per sequence (default for a sequence model: 20, or what --input-data holds)."""


class TensorSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    shapes: dict[str, Shape] = {}
    data: str = "random"
    sequence_length: int | None = None

    def label(self) -> dict[str, Any]:
        label = {
            "shape": " ".join(f"{name}:{','.join(map(str, shape))}" for name, shape in self.shapes.items()),
            "input_data": self.data != "random" and PurePath(self.data).name,
            "sequence_length": self.sequence_length,
        }
        return {key: value for key, value in label.items() if value}


class Input(Struct, frozen=True):
    name: str
    datatype: str
    shape: Shape = ()  # without the batch dimension; -1 where it varies
    optional: bool = False


class TensorModel(Struct, frozen=True, kw_only=True):
    """A model as its server describes it. A target keeps it in `dialect.details["model"]`."""

    inputs: tuple[Input, ...]
    max_batch_size: int | None = 0  # 0: it has no batch dimension; None: it has, and states no limit
    sequences: bool = False
    decoupled: bool = False  # answers a request any number of times
    binary: bool = True  # over HTTP, the server takes raw tensors after the JSON


class Tensor(Struct, frozen=True):
    name: str
    datatype: str
    shape: Shape
    data: bytes  # little-endian, row-major


class Inference(Struct, frozen=True, kw_only=True):
    """A request's payload."""

    tensors: tuple[Tensor, ...]
    batch_size: int = 1
    sequence_id: int = 0  # 0 for none


def pack_strings(strings: Iterable[bytes]) -> bytes:
    """The raw form of a BYTES tensor: each element follows its length."""
    return b"".join(len(string).to_bytes(4, "little") + string for string in strings)


def unpack_strings(data: bytes) -> list[bytes] | None:
    """None if the lengths do not add up."""
    strings, end = [], 0
    while end < len(data):
        start, end = end + 4, end + 4 + int.from_bytes(data[end : end + 4], "little")
        strings.append(data[start:end])
    return strings if end == len(data) else None


def parse_tensors(flags: Mapping[str, Any]) -> list[TensorSpec | None]:
    """One spec per combination of the listed shapes; a lone None if no tensor flag is given."""
    if not any(key in flags for key in TensorFlags.__annotations__):
        return [None]
    listed: dict[str, list[Shape]] = {}
    texts = flags.get("shape", ())
    for text in [texts] if isinstance(texts, str) else texts:
        name, shapes = _parse_shape(str(text).strip())
        listed[name] = list(dict.fromkeys([*listed.get(name, ()), *shapes]))
    _refuse_too_many(prod(map(len, listed.values())))
    length = parse_count(flags["sequence_length"], "--sequence-length") if "sequence_length" in flags else None
    if (length or 1) > MAX_SEQUENCE_LENGTH:
        raise InputError(f"--sequence-length {length} is past the limit of {MAX_SEQUENCE_LENGTH:,}.")
    if not (data := str(flags.get("input_data", "random"))):
        raise InputError("--input-data is empty. Give random, zero, a folder or a JSON file.")
    return [
        TensorSpec(shapes=dict(zip(listed, shapes, strict=True)), data=data, sequence_length=length)
        for shapes in product(*listed.values())
    ]


def _parse_shape(text: str) -> tuple[str, list[Shape]]:
    if not (match := _SHAPE.fullmatch(text)) or not match[2].strip():
        raise InputError(f"--shape takes an input's name and its dimensions, as INPUT:3,224,224, not {text!r}.")
    name, dimensions = match[1], match[2]
    # TensorFlow's names end in :0, and no range starts at 0.
    if dimensions.startswith("0:"):
        name, dimensions = f"{name}:0", dimensions[2:]
    choices = [
        [int(size) for size in parse_levels(part.split("|"), f"--shape {text}: each dimension")]
        for part in dimensions.split(",")
    ]
    _refuse_too_many(prod(map(len, choices)))
    return name, list(product(*choices))


def _refuse_too_many(count: int) -> None:
    if count > MAX_LEVELS:
        raise InputError(f"--shape makes {count:,} combinations, past the limit of {MAX_LEVELS:,}. List fewer.")
