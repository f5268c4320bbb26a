"""The safetensors format: a checkpoint's files as one table of tensors.

The safetensors library judges whether a file is sound, but we copy the bytes out: it keeps a file mapped, whose pages
stay resident and would double the memory of loading a layer.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from nibblemoe.checkpoint.errors import CheckpointError
from nibblemoe.checkpoint.io.source import Folder
from nibblemoe.checkpoint.io.tensors import DTYPES, Entry, TensorTable

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
_SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d{1,6})-of-(?P<count>\d{1,6})\.safetensors")
_MAX_HEADER = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class _Entry(Entry):
    """Its `position` is that of its first byte."""

    path: Path | None

    def read(self, *index: int | slice) -> torch.Tensor:
        assert self.path is not None
        part = torch.empty(self.shape, dtype=DTYPES[self.dtype], device="meta")[index]
        data = torch.empty(part.nbytes, dtype=torch.uint8, device="cpu")
        try:
            if part.is_contiguous():
                with self.path.open("rb") as file:
                    file.seek(self.position + int(part.storage_offset()) * part.itemsize)
                    if file.readinto(data.numpy().data) != len(data):
                        raise EOFError
            else:  # thousands of short runs of bytes, so they are copied out of a mapping, which ends with the call
                stored = np.memmap(self.path, np.uint8, "r", self.position, (*self.shape, part.itemsize))
                data.numpy().reshape(*part.shape, part.itemsize)[:] = stored[index]
        except OSError as error:
            raise self.error(f"cannot be read: {error.strerror}") from error
        except (EOFError, ValueError) as error:
            raise self.error("the file was truncated while it was being read") from error
        return data.view(part.dtype).view(part.shape)


class SafetensorsTable(TensorTable):
    def __init__(self, source: Folder, download: bool):
        self.source = source
        self._download = download
        self._headers: dict[str, dict[str, Entry]] = {}
        index = source.read_json(INDEX)
        if index is not None and _is_left_over(source, self._from_index(index)):
            index = None
        self.file_of = self._from_headers() if index is None else self._from_index(index)
        self.listing = INDEX if index is not None else next(iter(self._headers))

    def header(self, file: str, wanted: str | None = None) -> dict[str, Entry]:
        if file not in self._headers:
            where = self.source.where(file)
            remote = None if self._download else self.source.remote_header(file)
            if remote is not None:
                self._headers[file] = _entries(remote, where, None, 0)
            else:
                self._headers[file] = _read_header(self.source.fetch(file), where, wanted)
        return self._headers[file]

    def _from_index(self, index: dict[str, Any]) -> dict[str, str]:
        where, file_of = self.source.where(INDEX), index.get("weight_map")
        if not isinstance(file_of, dict):
            raise CheckpointError(f"{where}: has no weight_map from tensors to files")
        sound = set()
        for name, file in file_of.items():
            if not isinstance(file, str):
                raise CheckpointError(f"{where}: {name}: must map to a file name, got {file!r}")
            if file in sound:
                continue
            # Judged by its spelling, since the hub cache's links rightly lead out of the folder. A Windows path
            # knows both separators and drive letters.
            path = PureWindowsPath(file)
            if path.anchor or ".." in path.parts:
                raise CheckpointError(f"{where}: {name}: {file!r} points outside the checkpoint's folder")
            if path.suffix != ".safetensors":
                raise CheckpointError(f"{where}: {name}: {file!r} is not a safetensors file, and no other is read")
            sound.add(file)
        return file_of

    def _from_headers(self) -> dict[str, str]:
        file_of: dict[str, str] = {}
        for file in self._unindexed_files():
            for name, entry in self.header(file).items():
                if file_of.setdefault(name, file) != file:
                    raise entry.error(f"is also in {file_of[name]}, and there is no {INDEX} to choose between them")
        return file_of

    def _unindexed_files(self) -> list[str]:
        files = self.source.files()
        if SINGLE in files:
            return [SINGLE]
        shards = [match for file in files if file.startswith("model") and (match := _SHARD.fullmatch(file))]
        if not shards:
            raise CheckpointError(
                f"{self.source.where(SINGLE)}: is missing, and there are no shards and no {INDEX}; "
                "pickled weights (.bin, .pt) are never read"
            )
        for stem, count, digits in {(shard["stem"], shard["count"], len(shard["number"])) for shard in shards}:
            # Most writers count from 1; gpt-oss has a shard 0 as well, and some writers stop one short instead.
            first = f"{stem}-{0:0{digits}}-of-{count}.safetensors"
            for number in range(1, int(count) + (first not in files)):
                file = f"{stem}-{number:0{digits}}-of-{count}.safetensors"
                if file not in files:
                    raise CheckpointError(f"{self.source.where(file)}: this shard is missing")
        return [shard.string for shard in shards]


def _is_left_over(source: Folder, file_of: dict[str, str]) -> bool:
    """Saving one file over a sharded checkpoint, transformers removes the shards and leaves their index."""
    return (source.root / SINGLE).is_file() and not any((source.root / file).exists() for file in {*file_of.values()})


def _read_header(path: Path | None, where: str, wanted: str | None) -> dict[str, Entry]:
    def fault(cause: str) -> CheckpointError:
        return CheckpointError(f"{where}: {wanted}: {cause}" if wanted else f"{where}: {cause}")

    if path is None:
        raise fault("the file is missing")
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            prefix = file.read(8)
            length = int.from_bytes(prefix, "little")
            if prefix == b"version ":
                raise fault("the file is a Git LFS pointer, not the weights; run `git lfs pull`")
            if length > _MAX_HEADER:
                raise fault("the file is not in the safetensors format")
            if 8 + length > size:
                raise fault(f"the file is truncated: it ends inside its header, after {size} bytes")
            text = file.read(length)
    except OSError as error:
        raise fault(f"the file cannot be read: {error.strerror}") from error
    try:
        entries = _entries(json.loads(text), where, path, 8 + length)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise fault("the file's safetensors header is damaged") from error
    cut = [entry for entry in entries.values() if entry.position + entry.nbytes > size]
    if cut:
        first, needed = min(cut, key=lambda entry: entry.position), max(entry.position + entry.nbytes for entry in cut)
        raise first.error(f"the file is truncated at this tensor: it has {size} of {needed} bytes")
    try:
        with safe_open(path, "numpy"):
            return entries
    except SafetensorError as error:
        raise fault(f"the file is not valid safetensors: {error}") from error


def _entries(header: dict[str, Any], where: str, path: Path | None, data_start: int) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for name, tensor in header.items():
        if name != "__metadata__":
            dtype, shape, (start, end) = tensor["dtype"], tuple(tensor["shape"]), tensor["data_offsets"]
            entry = _Entry(name, where, dtype, shape, end - start, data_start + start, path is not None, path)
            if dtype == "F4" and shape:  # counted in codes; we count the bytes that hold them
                entry = replace(entry, dtype="U8", shape=(*shape[:-1], shape[-1] // 2), stored_as=(dtype, shape))
            entries[name] = entry
    return entries
