"""A checkpoint's safetensors files as one table of tensors. A file is opened only when one of its tensors is wanted.

The safetensors library judges whether a file is sound, but the bytes are copied out with plain reads: pages of a
mapped file stay resident until it is closed, which would double the memory of loading a layer.
"""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from nibblemoe.checkpoint.errors import CheckpointError
from nibblemoe.checkpoint.io.source import Folder

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
_SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d{1,6})-of-(?P<count>\d{1,6})\.safetensors")
_MAX_HEADER = 100_000_000  # the format's own limit
_DTYPES = {
    "U8": torch.uint8,
    "I8": torch.int8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class Entry:
    """A tensor as its file's header describes it."""

    name: str
    file: str  # as messages name it
    dtype: str  # in safetensors' spelling
    shape: tuple[int, ...]
    path: Path | None  # None when only the header was fetched
    offset: int
    nbytes: int

    @property
    def torch_dtype(self) -> torch.dtype | None:
        """None for a dtype that is not read."""
        return _DTYPES.get(self.dtype)

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.file}: {self.name}: {cause}")

    def read(self, index: int | None = None) -> torch.Tensor:
        """The tensor, or only `tensor[index]`, in memory of its own."""
        assert self.path is not None
        shape = self.shape if index is None else self.shape[1:]
        dtype = _DTYPES[self.dtype]
        data = torch.empty(math.prod(shape) * dtype.itemsize, dtype=torch.uint8, device="cpu")
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + (index or 0) * len(data))
                got = file.readinto(data.numpy().data)
        except OSError as error:
            raise self.error(f"cannot be read: {error.strerror}") from error
        if got != len(data):
            raise self.error("the file was truncated while it was being read")
        return data.view(dtype).view(shape)


class TensorFiles:
    """`file_of` maps every tensor's name to its file. Without `download`, a hub gives headers only."""

    def __init__(self, source: Folder, *, download: bool = True):
        self.source = source
        self._download = download
        self._headers: dict[str, dict[str, Entry]] = {}
        index = source.read_json(INDEX)
        if index is not None and _is_left_over(source, self._from_index(index)):
            index = None
        self.file_of = self._from_headers() if index is None else self._from_index(index)
        self.listing = INDEX if index is not None else next(iter(self._headers))  # where to say a name is absent

    def entry(self, name: str) -> Entry:
        file = self.file_of[name]
        header = self.header(file, name)
        if name not in header:
            raise CheckpointError(f"{self.source.where(file)}: {name}: is missing, though {INDEX} places it here")
        return header[name]

    def header(self, file: str, wanted: str | None = None) -> dict[str, Entry]:
        """The tensors in one file. `wanted` is the tensor to name if the file is missing or unsound."""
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
    cut = [entry for entry in entries.values() if entry.offset + entry.nbytes > size]
    if cut:
        first, needed = min(cut, key=lambda entry: entry.offset), max(entry.offset + entry.nbytes for entry in cut)
        raise first.error(f"the file is truncated at this tensor: it has {size} of {needed} bytes")
    try:
        with safe_open(path, "numpy"):
            return entries
    except SafetensorError as error:
        raise fault(f"the file is not valid safetensors: {error}") from error


def _entries(header: dict[str, Any], where: str, path: Path | None, data_start: int) -> dict[str, Entry]:
    entries = {}
    for name, tensor in header.items():
        if name != "__metadata__":
            dtype, shape, (start, end) = tensor["dtype"], tuple(tensor["shape"]), tensor["data_offsets"]
            if dtype == "F4" and shape:  # counted in codes; we count the bytes that hold them
                dtype, shape = "U8", (*shape[:-1], shape[-1] // 2)
            entries[name] = Entry(name, where, dtype, shape, path, data_start + start, end - start)
    return entries
