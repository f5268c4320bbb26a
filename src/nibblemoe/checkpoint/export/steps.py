"""The steps of a conversion. Each knows the tensors that it will write, and holds one matrix or less at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch

from nibblemoe.checkpoint.io.shard import Slot
from nibblemoe.checkpoint.io.tensors import DTYPES, Entry
from nibblemoe.checkpoint.read import StoredMatrix
from nibblemoe.checkpoint.schemes import BIAS, Fp4Scheme, Shape, Tensors
from nibblemoe.quantization.weights import largest_weights, quantize_under

Pieces = Iterator[tuple[str, torch.Tensor]]

_COPY_BYTES = 1 << 22
_NEGLIGIBLE = 2.0**-100  # a matrix below this is stored as zeros, since its global scale may have no reciprocal


@dataclass(frozen=True)
class Step:
    entry: Entry  # the first tensor that it reads
    slots: dict[str, Slot]
    run: Callable[[torch.device], Pieces]


def copy(entry: Entry) -> Step:
    """A tensor of any dtype, byte for byte."""

    def run(device: torch.device) -> Pieces:
        as_bytes = replace(entry, dtype="U8", shape=(entry.nbytes,))
        for at in range(0, entry.nbytes, _COPY_BYTES):
            yield entry.name, as_bytes.read(slice(at, at + _COPY_BYTES))

    itemsize = entry.nbytes // max(1, math.prod(entry.shape))
    return Step(entry, {entry.name: Slot(entry.dtype, entry.shape, itemsize)}, run)


def copy_bias(matrix: StoredMatrix, name: str) -> Step:
    """One projection's, out of a tensor that may hold several."""

    def run(device: torch.device) -> Pieces:
        yield name, matrix.read_field(BIAS)

    entry = matrix.fields[BIAS]
    return Step(entry, {name: Slot(entry.dtype, matrix.shape[:1], DTYPES[entry.dtype].itemsize)}, run)


def round_modules(modules: dict[str, StoredMatrix], scheme: Fp4Scheme, method: str) -> Step:
    """Modules that share a global scale, because engines multiply by them at once. Each has tensors of its own."""

    def run(device: torch.device) -> Pieces:
        for module, tensors in zip(modules, _encoded(list(modules.values()), scheme, method, device), strict=True):
            yield from ((f"{module}.{field}", tensor) for field, tensor in tensors.items())

    slots = {
        f"{module}.{field}": slot
        for module, matrix in modules.items()
        for field, slot in _slots(scheme, *matrix.shape).items()
    }
    return Step(next(iter(modules.values())).weight, slots, run)


def round_stack(experts: list[StoredMatrix], scheme: Fp4Scheme, method: str) -> Step:
    """A tensor [E, K, N] that stays one, under one global scale. It stays transposed too, unless it is in blocks."""
    stem = experts[0].weight.name.removesuffix(".weight")
    names = {field: stem if field == "weight" else f"{stem}_{field}" for field in scheme.dtypes}

    def run(device: torch.device) -> Pieces:
        for expert, tensors in enumerate(_encoded(experts, scheme, method, device)):
            for field, tensor in tensors.items():
                if field != scheme.global_scale:
                    yield names[field], tensor if scheme.blocked else tensor.view(torch.uint8).T
                elif expert == 0:
                    yield names[field], tensor

    slots = _slots(scheme, *experts[0].shape, (len(experts),), not scheme.blocked)
    return Step(experts[0].weight, {names[field]: slot for field, slot in slots.items()}, run)


def _encoded(matrices: list[StoredMatrix], scheme: Fp4Scheme, method: str, device: torch.device) -> Iterator[Tensors]:
    """Reads each matrix twice, first for the global scale, rather than hold them all."""
    largest = torch.stack([_largest(matrix, device) for matrix in matrices]).max()
    largest = largest.where(largest >= _NEGLIGIBLE, 0)
    for matrix in matrices:
        yield scheme.encode(quantize_under(matrix.values().to(device).contiguous(), largest, scheme.format, method))


def _largest(matrix: StoredMatrix, device: torch.device) -> torch.Tensor:
    largest = largest_weights(matrix.values().to(device).contiguous())
    if not largest.isfinite():
        where = "it" if matrix.expert is None else f"expert {matrix.expert}"
        raise matrix.weight.error(f"cannot be quantised: {where} holds NaN or inf")
    return largest


@functools.cache
def _slots(scheme: Fp4Scheme, rows: int, columns: int, stack: Shape = (), transposed: bool = False) -> dict[str, Slot]:
    shapes, dtypes = scheme.shapes(rows, columns, stack, transposed), scheme.dtypes.items()
    return {field: Slot(dtype, shapes[field][0], DTYPES[dtype].itemsize) for field, (dtype, *_) in dtypes}
