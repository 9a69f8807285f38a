"""MODEL.json."""

import os
from pathlib import Path

from infermeter._io.whole_file import whole_file
from infermeter._model.errors import InputError
from infermeter._model.fitted import FORMAT_VERSION, Fitted
from infermeter._store.folder import to_json
from infermeter._store.versioned import read_versioned


def load_model(path: Path) -> Fitted:
    otherwise = "is not a fitted model. Make one with: infermeter fit RESULT --out MODEL.json"
    return read_versioned(path, Fitted, "model_format", FORMAT_VERSION, otherwise=otherwise)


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
        with whole_file(Path(path)) as file:
            file.write(to_json(model))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from None
