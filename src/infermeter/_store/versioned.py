"""Reads the JSON documents that infermeter itself stored."""

import os
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from infermeter._io.text import read_json
from infermeter._model.errors import InputError

T = TypeVar("T")


class NewerFormatError(InputError):
    """Written by a later infermeter: unreadable here, but not damaged."""


def read_versioned(file: Path, shape: type[T], key: str, newest: int, *, otherwise: str, **defaults: Any) -> T:
    """`key` holds the format's version. `otherwise` is what to say about a file without one."""
    document = None if os.path.isdir(file) else read_json(file)
    if not isinstance(document, dict) or not isinstance(version := document.get(key), int):
        raise InputError(f"{file} {otherwise}")
    if version > newest:
        raise NewerFormatError(
            f"{file} has format version {version}; this infermeter reads up to {newest}. Upgrade infermeter."
        )
    return convert(defaults | document, shape, file)


def convert(document: Any, shape: type[T], file: Path) -> T:
    try:
        return msgspec.convert(document, shape)
    except msgspec.ValidationError as error:
        raise InputError(f"{file} is damaged: {error}.") from None
