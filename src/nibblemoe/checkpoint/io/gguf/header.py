"""One GGUF file's metadata and list of tensors, as the gguf package parses them, checked against the file's size."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFEndian, GGUFReader, GGUFValueType, ReaderField

from nibblemoe.checkpoint.errors import CheckpointError, blaming
from nibblemoe.checkpoint.io.opened import OpenedFile

_MAX_HEADER = 100_000_000  # as for safetensors; the largest vocabularies take a sixth of it
_MAX_AXES = 4


@dataclass(frozen=True)
class GgufTensor:
    name: str
    file: str  # as messages name it
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in weights, the slowest axis first
    position: int
    opened: OpenedFile | None  # None when only the header was fetched

    @property
    def row_bytes(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // weights * size

    @property
    def end(self) -> int:
        return self.position + math.prod(self.shape[:-1]) * self.row_bytes

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self}: {cause}")

    def __str__(self) -> str:
        return f"{self.file}: {self.name}"


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[GgufTensor]


def read_header(file: OpenedFile, whole_size: int | None = None) -> Header:
    """Given a `whole_size`, `file` is only the beginning of one that has it."""
    where, size, is_whole = file.where, whole_size or file.size, whole_size is None
    damage = ValueError, LookupError, TypeError, OverflowError, RecursionError
    with file.reading() as stream, blaming(f"{where}: the file's GGUF header is damaged", *damage):
        if (start := stream.read(8)) == b"version ":
            raise CheckpointError(f"{where}: the file is a Git LFS pointer, not the weights; run `git lfs pull`")
        if not start.startswith(b"GGUF"):
            raise CheckpointError(f"{where}: the file is {'not in the GGUF format' if start else 'empty'}")
        try:
            reader = _Reader(file, stream)
        except EOFError:
            cause = "the file is truncated or damaged" if size == file.size else "more of the file must be downloaded"
            raise CheckpointError(f"{where}: {cause}: its header does not end within {_limit(file)} bytes") from None
        if reader.endianess != GGUFEndian.LITTLE:
            raise CheckpointError(f"{where}: the file is big-endian, and only little-endian GGUF is read")
        metadata = reader.metadata()
        tensors = [_tensor(field, reader, where, file if is_whole else None) for field in reader.listed]
    tensors.sort(key=lambda tensor: tensor.position)
    for tensor, after in itertools.zip_longest(tensors, tensors[1:]):
        if tensor.end > size:
            raise tensor.error(f"the file is truncated at this tensor: it has {size} of {tensors[-1].end} bytes")
        if after and not 0 <= after.position - tensor.end < reader.alignment:
            raise tensor.error(f"the file is damaged: this tensor does not end where {after.name} begins")
    return Header(metadata, tensors)


def _tensor(field: ReaderField, reader: _Reader, where: str, file: OpenedFile | None) -> GgufTensor:
    sizes, (number,), (offset,) = (part.tolist() for part in field.parts[3:])
    if number not in GGML_QUANT_SIZES:
        raise CheckpointError(f"{where}: {field.name}: its type, number {number}, is not known to the gguf package")
    position = int(reader.data_offset) + offset
    tensor = GgufTensor(field.name, where, GGMLQuantizationType(number), tuple(sizes[::-1]), position, file)
    if not 0 < len(sizes) <= _MAX_AXES or 0 in sizes or sizes[0] % GGML_QUANT_SIZES[number][0]:
        raise tensor.error(f"shape {tensor.shape} cannot be that of a {tensor.type.name} tensor")
    return tensor


def _limit(file: OpenedFile) -> int:
    return min(file.size, _MAX_HEADER)


class _Reader(GGUFReader):
    """The package's reader makes NumPy arrays for every token of a vocabulary, which takes many seconds, and it reads
    on without end where a damaged count sends it past the end of the file. This one does neither."""

    def __init__(self, file: OpenedFile, stream: BinaryIO):
        self._stream, self._limit = stream, _limit(file)
        self.listed: list[ReaderField] = []
        super().__init__(file.path)

    def metadata(self) -> dict[str, Any]:
        return {
            key: field.parts[-1] if field.types == [GGUFValueType.ARRAY] else field.contents()
            for key, field in self.fields.items()
        }

    def _take(self, size: int) -> bytes:
        if size > self._limit or len(data := self._stream.read(size)) < size:
            raise EOFError
        return data

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> np.ndarray:
        kind = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
        if self._stream.seek(offset) > self._limit:
            raise EOFError
        return np.frombuffer(self._take(int(count) * kind.itemsize), kind)

    def _get_field_parts(self, offset: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(offset, raw_type)
        kind, count = GGUFValueType(self._get(offset, np.uint32)[0]), int(self._get(offset + 4, np.uint64)[0])
        if kind == GGUFValueType.ARRAY:
            raise ValueError("it has an array of arrays")
        if kind != GGUFValueType.STRING:
            values = self._get(offset + 12, self.gguf_scalar_to_np[kind], count).tolist()
        elif 8 * count > self._limit:
            raise EOFError
        else:
            order: Any = "little" if self.endianess == GGUFEndian.LITTLE else "big"
            values = [self._take(int.from_bytes(self._take(8), order)).decode() for _ in range(count)]
        return self._stream.tell() - offset, [values], [0], [GGUFValueType.ARRAY]

    def _build_tensors(self, start: int, fields: list[ReaderField]) -> None:
        self.listed = fields
