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
        value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's numbers and arrays
        try:
            value = as_items(value) if get_origin(hint) is list else as_one(value)
            value = msgspec.convert(value, str if hint is Path else hint)
        except (msgspec.ValidationError, TypeError) as error:
            raise InputError(f"{place}: {name} has the wrong type. {error}.") from None
        flags[name] = Path(os.path.expanduser(value)) if hint is Path else value
    return flags


def as_items(value: Any) -> list[Any]:
    """A repeatable flag's values. A mapping, also inside a list, stands for `name: value` lines."""
    if isinstance(value, dict):
        return [f"{name}: {'' if item is None else item}" for name, item in value.items()]
    return [item for part in value for item in as_items(part)] if isinstance(value, list | tuple) else [value]


def as_one(value: Any) -> Any:
    """Any other flag's value: a mapping is JSON, and a list holds levels."""
    if isinstance(value, dict):
        return json.dumps(value)
    return ",".join(map(str, value)) if isinstance(value, list | tuple | range) else value
