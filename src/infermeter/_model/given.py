"""Checks flags that come as Python or YAML values instead of words."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_origin, get_type_hints

import msgspec

from infermeter._model.errors import InputError, unknown


def checked_flags(given: Mapping[str, Any], shape: type, place: str) -> Any:
    """`given` as the TypedDict `shape`. A list stands for levels, a lone value for a list of one, None for nothing."""
    hints, flags = get_type_hints(shape), {}
    for key, value in given.items():
        if (name := str(key).lower().replace("-", "_")) not in hints:
            raise unknown(f"key in {place}:", str(key), hints)
        if value is None:
            continue
        hint, value = hints[name], os.fspath(value) if isinstance(value, os.PathLike) else value
        if get_origin(hint) is list:
            pairs = [f"{k}: {v}" for k, v in value.items()] if isinstance(value, dict) else value
            value = [pairs] if isinstance(pairs, str) else pairs
        elif isinstance(value, dict):
            value = json.dumps(value)
        elif isinstance(value, list | tuple | range):
            value = ",".join(map(str, value))
        try:
            flags[name] = Path(msgspec.convert(value, str)) if hint is Path else msgspec.convert(value, hint)
        except msgspec.ValidationError as error:
            raise InputError(f"{place}: {name} has the wrong type. {error}.") from None
    return flags
