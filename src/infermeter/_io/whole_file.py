"""Writes a file whole or not at all, since one that a full disk cut short may pass for a good one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """An error on the way leaves an earlier file as it was. A link, a pipe or a device is written through."""
    if path.is_symlink() or (path.exists() and not path.is_file()):
        with path.open("wb") as file:
            yield file
        return
    draft = path.with_name(f".{os.urandom(8).hex()}.part")
    try:
        with draft.open("xb") as file:
            with suppress(OSError):  # there may be no earlier file
                shutil.copymode(path, draft)
            yield file
        shutil.move(draft, path)  # unlike a rename, also onto a file that is mounted into a container
    finally:
        draft.unlink(missing_ok=True)
