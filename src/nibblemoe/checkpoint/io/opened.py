"""A file that must stay as it was when it was first opened, since its tensors are read by their offsets."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import torch

from nibblemoe.checkpoint.errors import CheckpointError

_TICK = 0.01  # the longest step, in seconds, of the clock by which Linux dates files
_MAX_BUFFERS = 1024  # of one system call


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
        self.read_into([(position, data.numpy().data)], culprit)
        return data

    def read_into(self, targets: Iterable[tuple[int, memoryview]], culprit: str) -> None:
        """Fill each buffer from its position. One that begins where the last ends shares its system call."""
        calls, end = list[tuple[int, list[memoryview]]](), -1
        for position, buffer in targets:
            if position != end or len(calls[-1][1]) == _MAX_BUFFERS:
                calls.append((position, []))
            calls[-1][1].append(buffer)
            end = position + len(buffer)
        with self.reading(culprit) as file:
            for position, buffers in calls:
                if not _fill(file, position, buffers):
                    raise CheckpointError(f"{culprit}: the file ends inside this tensor")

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


def _fill(file: BinaryIO, position: int, buffers: list[memoryview]) -> bool:
    """Whether the file is long enough. One call may stop short of its end, and Windows has no such call."""
    done = os.preadv(file.fileno(), buffers, position) if hasattr(os, "preadv") else 0
    if done < sum(map(len, buffers)):
        file.seek(position + done)
        for buffer in buffers:
            rest, done = buffer[done:], max(0, done - len(buffer))
            if file.readinto(rest) != len(rest):  # type: ignore[attr-defined]
                return False
    return True


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    """A writer can restore mtime, but not ctime. Inode numbers are left out: mounted object stores renew them."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
