"""A file that must stay as it was when it was first opened, since its tensors are read by their offsets."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import torch

from nibblemoe.checkpoint.errors import CheckpointError

_TICK = 0.01  # the longest step, in seconds, of the clock by which Linux dates files


class OpenedFile:
    """It keeps no descriptor, as a checkpoint may have thousands of files. Nor is it mapped: the pages would stay
    resident, and a file that shrinks under a mapping kills the process."""

    def __init__(self, path: Path, where: str):
        self.path, self.where = path, where
        try:
            status = path.stat()
        except OSError as error:
            raise CheckpointError(f"{where}: cannot be read: {error.strerror}") from error
        self.size, self._stamp = status.st_size, _stamp(status)
        if 0 <= (age := time.time() - status.st_ctime) < _TICK:
            time.sleep(_TICK - age)  # or a second write could get the same date

    @contextmanager
    def reading(self, culprit: str | None = None) -> Iterator[BinaryIO]:
        """If the file has changed by the end of the block, that error replaces any other."""
        culprit = culprit or self.where
        try:
            with self.path.open("rb") as file:
                yield file
        except Exception as error:
            self.check_unchanged(culprit)
            if isinstance(error, OSError):
                raise CheckpointError(f"{culprit}: cannot be read: {error.strerror}") from error
            raise
        self.check_unchanged(culprit)

    def read(self, position: int, size: int, culprit: str) -> torch.Tensor:
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        with self.reading(culprit) as file:
            file.seek(position)
            if file.readinto(data.numpy().data) != size:  # type: ignore[attr-defined]
                raise CheckpointError(f"{culprit}: the file ends inside this tensor")
        return data

    def check_unchanged(self, culprit: str | None = None) -> None:
        try:
            status = self.path.stat()
        except OSError:
            fate = "removed"
        else:
            if _stamp(status) == self._stamp:
                return
            fate = "truncated or saved again" if status.st_size < self.size else "changed"
        raise CheckpointError(f"{culprit or self.where}: the file was {fate} while it was being read")


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    """A writer can restore mtime, but not ctime. Inode numbers are left out: mounted object stores renew them."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
