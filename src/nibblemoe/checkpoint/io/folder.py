"""A new folder that appears whole or not at all.

Its files are written to a sibling folder, under names that no loader looks for. A failure removes that folder, and
a process that is killed outright leaves only those names behind.
"""

from __future__ import annotations

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from rich.filesize import decimal

_PARTIAL = ".partial"


class NewFolder:
    def __init__(self, staging: Path):
        self._staging = staging
        self.names: list[str] = []

    @contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        """A file to write, which is on the disk once the block ends."""
        path = self._staging / (name + _PARTIAL)
        path.parent.mkdir(exist_ok=True)
        with path.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        self.names.append(name)

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        with self.open(name) as file:
            file.write(json.dumps(content, indent=2).encode() + b"\n")


def check_absent(path: Path) -> None:
    if os.path.lexists(path):
        raise FileExistsError(f"{path}: already exists, and is never overwritten; give a new folder")


@contextmanager
def new_folder(path: Path, size: int) -> Iterator[NewFolder]:
    """A folder for about `size` bytes, whose files take their names in the order in which they were written."""
    staging = path.with_name(f"{path.name}{_PARTIAL}-{secrets.token_hex(4)}")
    try:
        staging.mkdir(parents=True)
        if size > (free := shutil.disk_usage(staging).free):
            raise OSError(f"it needs {decimal(size)} of space, and its disk has {decimal(free)} left")
        folder = NewFolder(staging)
        yield folder
        if os.path.lexists(path):
            raise OSError("something else has taken that name meanwhile")
        for name in folder.names:
            (staging / (name + _PARTIAL)).rename(staging / name)
        staging.rename(path)
    except OSError as error:
        raise OSError(f"{path}: was not written: {error.strerror or error}") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
