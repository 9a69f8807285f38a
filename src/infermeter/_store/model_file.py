"""MODEL.json."""

import os
from pathlib import Path

import msgspec

from infermeter._io.text import read_json
from infermeter._model.errors import InputError
from infermeter._model.fitted import FORMAT_VERSION, Fitted
from infermeter._store.folder import to_json


def load_model(path: Path) -> Fitted:
    document = None if os.path.isdir(path) else read_json(path)
    version = document.get("model_format") if isinstance(document, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} is not a fitted model. Make one with: infermeter fit RESULT --out MODEL.json")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}; this infermeter reads up to {FORMAT_VERSION}. Upgrade infermeter."
        )
    try:
        return msgspec.convert(document, Fitted)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is damaged: {error}. Run `infermeter fit` again.") from None


def check_model_path(path: Path) -> None:
    """An earlier model may be replaced, since it can be made again. Nothing else may."""
    if os.path.isdir(path):
        raise InputError(f"--out {path} is a folder. Name the model's file, such as {Path(path) / 'model.json'}.")
    if os.path.isfile(path) and os.path.getsize(path):
        try:
            load_model(path)
        except InputError:
            raise InputError(f"{path} exists and is not a fitted model, so it stays. Choose another --out.") from None


def save_model(model: Fitted, path: Path) -> None:
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(to_json(model))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from None
