"""The safetensors format: a checkpoint's files as one table of tensors.

The safetensors library judges whether a file is sound, but we copy the bytes out: it keeps a file mapped, whose pages
stay resident and would double the memory of loading a layer.
"""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from nibblemoe.checkpoint.errors import CheckpointError
from nibblemoe.checkpoint.io.discovery import INDEX, SINGLE, find_weights, is_usual
from nibblemoe.checkpoint.io.opened import OpenedFile
from nibblemoe.checkpoint.io.source import Folder
from nibblemoe.checkpoint.io.tensors import DTYPES, Entry, TensorTable

__all__ = ["INDEX", "SINGLE", "SafetensorsTable", "read_header"]

_MAX_HEADER = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class _Entry(Entry):
    """Its `position` is that of its first byte."""

    opened: OpenedFile | None

    @property
    def verbatim(self) -> OpenedFile | None:
        return self.opened

    def read(self, *index: int | slice) -> torch.Tensor:
        assert self.opened is not None
        part = torch.empty(self.shape, dtype=DTYPES[self.dtype], device="meta")[index]
        # One read from its first element to its last, since a slice of columns is thousands of short runs.
        span = part.numel() and 1 + sum((size - 1) * step for size, step in zip(part.shape, part.stride(), strict=True))
        start, width = int(part.storage_offset()), part.itemsize
        data = self.opened.read(self.position + start * width, span * width, str(self))
        if not part.is_contiguous():
            data = data.as_strided((*part.shape, width), (*(step * width for step in part.stride()), 1)).contiguous()
        return data.view(part.dtype).view(part.shape)


class SafetensorsTable(TensorTable):
    def __init__(self, source: Folder, download: bool):
        self.source = source
        self._download = download
        self._headers: dict[str, dict[str, Entry]] = {}
        self._remote: dict[str, dict[str, Entry]] = {}
        self.listing, self.file_of = find_weights(source, self._names_in)

    def header(self, file: str, wanted: str | None = None) -> dict[str, Entry]:
        if file not in self._headers:
            remote = None if self._download else self._remote_header(file)
            where = self.source.where(file)
            self._headers[file] = read_header(self.source.open(file), where, wanted) if remote is None else remote
        return self._headers[file]

    def _names_in(self, file: str) -> Collection[str]:
        """A file that may be no part of the model is not downloaded to find out."""
        remote = None if self._download and is_usual(file) else self._remote_header(file)
        return self.header(file) if remote is None else remote

    def _remote_header(self, file: str) -> dict[str, Entry] | None:
        if file not in self._remote and (header := self.source.remote_header(file)) is not None:
            self._remote[file] = _entries(header, self.source.where(file), None, 0)
        return self._remote.get(file)


def read_header(file: OpenedFile | None, where: str, wanted: str | None) -> dict[str, Entry]:
    culprit = f"{where}: {wanted}" if wanted else where
    if file is None:
        raise CheckpointError(f"{culprit}: the file is missing")
    with file.reading(culprit) as stream:
        prefix, size = stream.read(8), file.size
        length = int.from_bytes(prefix, "little")
        if prefix == b"version ":
            raise CheckpointError(f"{culprit}: the file is a Git LFS pointer, not the weights; run `git lfs pull`")
        if length > _MAX_HEADER:
            raise CheckpointError(f"{culprit}: the file is not in the safetensors format")
        if 8 + length > size:
            raise CheckpointError(f"{culprit}: the file is truncated: it ends inside its header, after {size} bytes")
        try:
            entries = _entries(json.loads(stream.read(length)), where, file, 8 + length)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise CheckpointError(f"{culprit}: the file's safetensors header is damaged") from error
        if cut := [entry for entry in entries.values() if entry.position + entry.nbytes > size]:
            first, needed = min(cut, key=lambda each: each.position), max(each.position + each.nbytes for each in cut)
            raise first.error(f"the file is truncated at this tensor: it has {size} of {needed} bytes")
        try:
            with safe_open(file.path, "numpy"):
                return entries
        except SafetensorError as error:
            raise CheckpointError(f"{culprit}: the file is not valid safetensors: {error}") from error


def _entries(header: dict[str, Any], where: str, file: OpenedFile | None, data_start: int) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for name, tensor in header.items():
        if name != "__metadata__":
            dtype, shape, (start, end) = tensor["dtype"], tuple(tensor["shape"]), tensor["data_offsets"]
            entry = _Entry(name, where, dtype, shape, end - start, data_start + start, file is not None, file)
            if dtype == "F4" and shape:  # counted in codes; we count the bytes that hold them
                entry = replace(entry, dtype="U8", shape=(*shape[:-1], shape[-1] // 2), stored_as=(dtype, shape))
            entries[name] = entry
    return entries
