"""Files that appear all together or not at all: as a new folder, or in place of older ones in a folder that stays.

Either way they are first written to a staging folder, where no loader looks, and which a failure removes.
"""

from __future__ import annotations

import json
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from rich.filesize import decimal

from nibblemoe.checkpoint.io.source import CONFIG

_PARTIAL = ".partial"
_HIDDEN = ".nibblemoe"  # how a staging folder's name begins, inside the folder that it serves
_OLD, _NEW, _CURRENT, _MOVED = "old", "new", "current", "moved"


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
        _sync(path)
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
    with _blaming(path), _staging(path) as staging:
        if size > (free := shutil.disk_usage(staging).free):
            raise OSError(f"it needs {decimal(size)} of space, and its disk has {decimal(free)} left")
        folder = NewFolder(staging)
        yield folder
        if os.path.lexists(path):
            raise OSError("something else has taken that name meanwhile")
        for name in folder.names:
            (staging / (name + _PARTIAL)).rename(staging / name)
        staging.rename(path)


@contextmanager
def replacing_files(path: Path, outdated: Callable[[Path], Iterable[str]]) -> Iterator[Path]:
    """An empty folder to write to. Its files then enter `path`, as those leave that `outdated` names when shown it.

    `path` itself is never moved, since it may be a mount point, a link's target or someone's working directory.
    """
    with _blaming(path):
        path.mkdir(parents=True, exist_ok=True)
        with _sole_writer(path) as alone:
            for abandoned in list(path.glob(f"{_HIDDEN}{_PARTIAL}-*")) if alone else ():
                _clear(abandoned)
            with _staging(path / _HIDDEN) as staging:
                (staging / _NEW).mkdir()
                yield staging / _NEW
                written = sorted(os.listdir(staging / _NEW))
                for name in *written, ".":
                    _sync(staging / _NEW / name)
                _switch(staging, sorted({*written, *outdated(staging / _NEW)}))


def _switch(staging: Path, names: list[str]) -> None:
    """No system call renames several files, so each name becomes a link through one link, and that is what changes:

        path/name -> staging/current/name        current -> old, and then current -> new

    A file that one side lacks is a dangling link meanwhile. `_clear` puts real files in the links' places.
    """
    path, old, current = staging.parent, staging / _OLD, staging / _CURRENT
    for name in names:
        if (path / name).is_dir():
            raise OSError(f"{name} is a folder")
    old.mkdir()
    present = [name for name in names if (path / name).exists()]
    try:
        current.symlink_to(_OLD)
        for name in present:
            if (path / name).is_symlink():  # as in the hub's cache. What it leads to is not ours to change
                (old / name).symlink_to(os.path.relpath((path / name).resolve(), old.resolve()))
            else:
                os.link(path / name, old / name)
    except OSError:
        return _switch_without_links(staging, present)
    _sync(old)
    for name in names:
        _link(staging, path / name, Path(staging.name, _CURRENT, name))
    _sync(path)
    _link(staging, current, Path(_NEW))
    _sync(staging)


def _switch_without_links(staging: Path, present: list[str]) -> None:
    """As on FAT. The config leaves first and comes last, so nothing loads in between, and an error undoes it all."""

    def move_back(source: Path, target: Path) -> None:
        if not os.path.lexists(source):
            target.replace(source)

    path, moved, new = staging.parent, staging / _MOVED, staging / _NEW
    moved.mkdir()
    moves = [(path / name, moved / name) for name in sorted(present, key=CONFIG.__ne__)]
    moves += [(new / name, path / name) for name in sorted(os.listdir(new), key=CONFIG.__eq__)]
    with ExitStack() as undo:
        for source, target in moves:
            undo.callback(move_back, source, target)
            source.replace(target)
        undo.pop_all()


def _link(staging: Path, link: Path, target: Path) -> None:
    """In one step, whatever is there."""
    (staging / "link").symlink_to(target)
    (staging / "link").replace(link)


def _clear(staging: Path) -> None:
    """Remove a staging folder, once the links into it have given way to the files that they lead to."""
    for link in list(staging.parent.iterdir()) if os.path.lexists(staging / _CURRENT) else ():
        if link.is_symlink() and link.readlink() == Path(staging.name, _CURRENT, link.name):
            file = staging / _CURRENT / link.name
            if file.is_symlink():
                (staging / "link").unlink(missing_ok=True)
                _link(staging, link, Path(os.path.relpath(file.resolve(), staging.parent.resolve())))
            elif file.exists():
                file.replace(link)
            else:
                link.unlink()
            _sync(staging.parent)
    if (staging.parent / CONFIG).exists() or not (staging / _MOVED / CONFIG).exists():  # else it has the only copy
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def _staging(stem: Path) -> Iterator[Path]:
    staging = stem.with_name(f"{stem.name}{_PARTIAL}-{secrets.token_hex(4)}")
    try:
        staging.mkdir(parents=True)
        yield staging
    finally:
        try:
            _clear(staging)
        except BaseException:  # such as Ctrl-C, which should not leave links behind
            _clear(staging)
            raise


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(f"{path}: was not written: {error.strerror or error}") from error


@contextmanager
def _sole_writer(path: Path) -> Iterator[bool]:
    """Wait for any other writer to finish. False where a folder cannot be locked, as on NFS."""
    with ExitStack() as stack:
        alone = False
        if sys.platform != "win32":
            import fcntl

            stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                alone = True
        yield alone


def _sync(path: Path) -> None:
    """Put a file, or a folder's names, on the disk. Not every system can do that for a folder."""
    with suppress(OSError) if path.is_dir() else ExitStack():
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
