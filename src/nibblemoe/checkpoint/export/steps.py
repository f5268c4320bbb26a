"""The steps of a conversion. Each knows the tensors that it will write, and holds one matrix or less at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch

from nibblemoe.checkpoint.export.encoding import encode
from nibblemoe.checkpoint.io.safetensors import Entry
from nibblemoe.checkpoint.io.shard import Slot
from nibblemoe.checkpoint.schemes import Dialect
from nibblemoe.formats.spec import Format
from nibblemoe.formats.tensor import Fp4Tensor
from nibblemoe.quantization.weights import largest_weights, quantize_under

Pieces = Iterator[tuple[str, torch.Tensor]]

_COPY_BYTES = 1 << 22
_NEGLIGIBLE = 2.0**-100  # a matrix below this is stored as zeros, since its global scale may have no reciprocal
_DTYPE_NAMES = {torch.uint8: "U8", torch.float8_e4m3fn: "F8_E4M3", torch.float32: "F32"}


@dataclass(frozen=True)
class Part:
    """A matrix [N, K] or a bias [N] within a source tensor."""

    entry: Entry
    expert: int | None = None  # of a tensor that holds them all
    transposed: bool = False
    rows: slice = field(default_factory=lambda: slice(None))

    @property
    def shape(self) -> tuple[int, ...]:
        stored = self.entry.shape if self.expert is None else self.entry.shape[1:]
        rows, *columns = reversed(stored) if self.transposed else stored
        return len(range(rows)[self.rows]), *columns

    def read(self, device: torch.device) -> torch.Tensor:
        stored = self.entry.read(self.expert).to(device)
        return (stored.T if self.transposed else stored)[self.rows].contiguous()


@dataclass(frozen=True)
class Copy:
    """A tensor of any dtype, byte for byte."""

    entry: Entry
    name: str

    def slots(self) -> dict[str, Slot]:
        return {self.name: Slot(self.entry.dtype, self.entry.shape, _itemsize(self.entry))}

    def run(self, device: torch.device) -> Pieces:
        for at in range(0, self.entry.nbytes, _COPY_BYTES):
            size = min(_COPY_BYTES, self.entry.nbytes - at)
            yield self.name, replace(self.entry, dtype="U8", shape=(size,), offset=self.entry.offset + at).read()


@dataclass(frozen=True)
class Extract:
    """One projection's bias, out of a tensor that holds several."""

    part: Part
    name: str

    @property
    def entry(self) -> Entry:
        return self.part.entry

    def slots(self) -> dict[str, Slot]:
        return {self.name: Slot(self.entry.dtype, self.part.shape, _itemsize(self.entry))}

    def run(self, device: torch.device) -> Pieces:
        yield self.name, self.part.read(device)


@dataclass(frozen=True)
class Round:
    """Modules that share a global scale, because engines multiply by them at once. Each has tensors of its own."""

    modules: dict[str, Part]
    dialect: Dialect
    method: str

    @property
    def entry(self) -> Entry:
        return next(iter(self.modules.values())).entry

    def slots(self) -> dict[str, Slot]:
        return {
            f"{module}.{key}": slot
            for module, part in self.modules.items()
            for key, slot in _encoded_slots(part.shape, self.dialect).items()
        }

    def run(self, device: torch.device) -> Pieces:
        weights = _rounded(list(self.modules.values()), self.dialect, self.method, device)
        for module, weight in zip(self.modules, weights, strict=True):
            for key, tensor in encode(weight, self.dialect).items():
                yield f"{module}.{key}", tensor


@dataclass(frozen=True)
class RoundStack:
    """A tensor [E, K, N] that stays one, under one global scale. It stays transposed too, unless it is in blocks."""

    entry: Entry
    dialect: Dialect
    method: str
    transposed: bool

    def slots(self) -> dict[str, Slot]:
        parts, slots = self._parts(), {}
        for key, slot in _encoded_slots(parts[0].shape, self.dialect).items():
            shape = slot.shape if self.dialect.blocked else slot.shape[::-1]
            slots[self._name(key)] = replace(slot, shape=(len(parts), *shape) if shape else ())
        return slots

    def run(self, device: torch.device) -> Pieces:
        for expert, weight in enumerate(_rounded(self._parts(), self.dialect, self.method, device)):
            for key, tensor in encode(weight, self.dialect).items():
                if key != self.dialect.global_scale:
                    yield self._name(key), tensor if self.dialect.blocked else tensor.view(torch.uint8).T
                elif expert == 0:
                    yield self._name(key), tensor

    def _parts(self) -> list[Part]:
        return [Part(self.entry, expert, self.transposed) for expert in range(self.entry.shape[0])]

    def _name(self, key: str) -> str:
        stem = self.entry.name.removesuffix(".weight")
        return stem if key == "weight" else f"{stem}_{key}"


Step = Copy | Extract | Round | RoundStack


def _rounded(parts: list[Part], dialect: Dialect, method: str, device: torch.device) -> Iterator[Fp4Tensor]:
    """Reads each matrix twice, first for the global scale, rather than hold them all."""
    largest = torch.stack([_largest(part, device) for part in parts]).max()
    largest = largest.where(largest >= _NEGLIGIBLE, 0)
    for part in parts:
        yield quantize_under(part.read(device), largest, _format(dialect), method)


def _largest(part: Part, device: torch.device) -> torch.Tensor:
    largest = largest_weights(part.read(device))
    if not largest.isfinite():
        where = "it" if part.expert is None else f"expert {part.expert}"
        raise part.entry.error(f"cannot be quantised: {where} holds NaN or inf")
    return largest


@functools.cache
def _encoded_slots(shape: tuple[int, int], dialect: Dialect) -> dict[str, Slot]:
    (rows, columns), format = shape, _format(dialect)
    codes = torch.empty(rows, columns // 2, dtype=torch.uint8, device="meta")
    scales = torch.empty(rows, columns // format.block, dtype=format.scale_dtype, device="meta")
    fields = encode(Fp4Tensor(codes, scales), dialect)
    return {key: Slot(_DTYPE_NAMES[like.dtype], tuple(like.shape), like.itemsize) for key, like in fields.items()}


def _format(dialect: Dialect) -> Format:
    assert dialect.format is not None
    return dialect.format


def _itemsize(entry: Entry) -> int:
    return entry.nbytes // max(1, math.prod(entry.shape))
