"""Files: where they come from, their tensors as one table, and how new ones are written."""

from __future__ import annotations

import os
import re
from pathlib import Path, PureWindowsPath

from nibblemoe.checkpoint.errors import CheckpointError, listed
from nibblemoe.checkpoint.io.gguf.source import GgufSource, is_gguf, parts_of
from nibblemoe.checkpoint.io.hub import Access, Hub, HubFile
from nibblemoe.checkpoint.io.safetensors import SafetensorsTable
from nibblemoe.checkpoint.io.source import CONFIG, Folder
from nibblemoe.checkpoint.io.tensors import Entry, TensorTable

__all__ = ["CONFIG", "Entry", "Folder", "GgufSource", "TensorTable", "is_gguf", "open_source", "open_tensors"]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_FILE = re.compile(rf"(?P<repo>{_HUB_ID.pattern})/(?P<file>(?:\w[^/\\:]*/)*\w[^/\\:]*\.(?i:gguf))")


def open_source(
    checkpoint: str | os.PathLike[str],
    revision: str | None = None,
    *,
    subfolder: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
    token: str | bool | None = None,
) -> Folder:
    """A folder, a GGUF file, "owner/name" or "owner/name/file.gguf". What exists locally wins over the hub."""
    if not isinstance(checkpoint, str | os.PathLike):
        raise TypeError(f"checkpoint must be a folder or a hub id, got {type(checkpoint).__name__}")
    path, inner = Path(os.path.expanduser(checkpoint)), PureWindowsPath(subfolder or "")  # knows both separators
    if inner.anchor or ".." in inner.parts:
        raise ValueError(f"subfolder must lie within the checkpoint, got {subfolder!r}")
    if inner.parts and is_gguf(path):
        raise ValueError(f"subfolder applies to a folder or a hub id, but {checkpoint} names a file")
    access = Access(cache_dir and os.path.expanduser(cache_dir), local_files_only, token)
    if os.path.exists(path):
        if revision is not None:
            raise ValueError(f"revision applies to a hub id, but {path} is a {'folder' if path.is_dir() else 'file'}")
        if not (path := path / inner.as_posix()).exists():
            raise CheckpointError(f"{path}: there is no such folder")
        return _open_local(path)
    if isinstance(checkpoint, str) and (named := _HUB_FILE.fullmatch(checkpoint)) and not path.parent.is_dir():
        return GgufSource(HubFile(named["repo"], parts_of(named["file"])[0], revision, access), named["file"])
    could_be_hub = isinstance(checkpoint, str) and _HUB_ID.fullmatch(checkpoint)
    if is_gguf(path) and (not could_be_hub or path.parent.is_dir()):
        raise CheckpointError(f"{checkpoint}: there is no such file; one on the hub is named owner/name/file.gguf")
    if could_be_hub:
        return Hub.with_config(str(checkpoint), revision, access, inner.as_posix())
    raise CheckpointError(f"{checkpoint}: there is no such folder, and a hub id looks like owner/name")


def _open_local(path: Path) -> Folder:
    if path.is_file() and is_gguf(path):
        return GgufSource(Folder(path.parent), path.name)
    if not path.is_dir():
        raise CheckpointError(f"{path}: is a file, and not GGUF; give the folder that holds it and {CONFIG}")
    folder = Folder(path)
    if not folder.is_local(folder.config_file) and (files := sorted(file.name for file in path.glob("*.gguf"))):
        raise CheckpointError(f"{folder.where(CONFIG)}: is missing; for GGUF, give the file itself: {listed(files)}")
    return folder


def open_tensors(source: Folder, *, download: bool = True) -> TensorTable:
    """Without `download`, a hub gives headers only."""
    if not isinstance(source, GgufSource):
        return SafetensorsTable(source, download)
    from nibblemoe.checkpoint.io.gguf.table import GgufTable

    return GgufTable(source, download)
