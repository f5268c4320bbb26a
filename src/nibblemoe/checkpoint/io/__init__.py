"""Files: where they come from, their tensors as one table, and how new ones are written."""

from __future__ import annotations

import os
import re
from pathlib import Path

from nibblemoe.checkpoint.errors import CheckpointError
from nibblemoe.checkpoint.io.hub import Hub
from nibblemoe.checkpoint.io.safetensors import SafetensorsTable
from nibblemoe.checkpoint.io.source import CONFIG, Folder
from nibblemoe.checkpoint.io.tensors import Entry, TensorTable

__all__ = ["CONFIG", "Entry", "Folder", "TensorTable", "open_source", "open_tensors"]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def open_source(checkpoint: str | os.PathLike[str], revision: str | None = None) -> Folder:
    """An existing folder wins over a hub id of the same name."""
    if not isinstance(checkpoint, str | os.PathLike):
        raise TypeError(f"checkpoint must be a folder or a hub id, got {type(checkpoint).__name__}")
    path = Path(os.path.expanduser(checkpoint))
    if path.is_dir():
        if revision is not None:
            raise ValueError(f"revision applies to a hub id, but {path} is a folder")
        return Folder(path)
    if path.exists():
        raise CheckpointError(f"{path}: is a file; give the folder that holds it and {CONFIG}")
    if isinstance(checkpoint, str) and _HUB_ID.fullmatch(checkpoint):
        return Hub.with_config(checkpoint, revision)
    raise CheckpointError(f"{checkpoint}: there is no such folder, and a hub id looks like owner/name")


def open_tensors(source: Folder, *, download: bool = True) -> TensorTable:
    """Without `download`, a hub gives headers only."""
    return SafetensorsTable(source, download)
