"""The steps of a conversion. Each knows the tensors that it will write, and holds one matrix or less at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch

from nibblemoe.checkpoint.declare import Json
from nibblemoe.checkpoint.export.fp8 import fp8_entry, fp8_scales
from nibblemoe.checkpoint.export.rounder import Group, Rounder
from nibblemoe.checkpoint.io.shard import Slot
from nibblemoe.checkpoint.io.tensors import DTYPES, Entry
from nibblemoe.checkpoint.read import StoredMatrix, check_finite
from nibblemoe.checkpoint.schemes import BIAS, FLOATS, Fp4Scheme, Shape, Tensors

Pieces = Iterator[tuple[str, torch.Tensor]]

_COPY_BYTES = 1 << 22
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Step:
    entry: Entry  # the first tensor that it reads
    slots: dict[str, Slot]
    run: Callable[[torch.device], Pieces]
    group: Group = ()  # the matrices that it rounds


def copy(entry: Entry) -> Step:
    """A tensor of any dtype, byte for byte."""

    def run(device: torch.device) -> Pieces:
        as_bytes = replace(entry, dtype="U8", shape=(entry.nbytes,))
        dtype = DTYPES.get(entry.dtype, torch.uint8)
        size = _COPY_BYTES // dtype.itemsize * dtype.itemsize
        for at in range(0, entry.nbytes, size):
            piece = as_bytes.read(slice(at, at + size))
            check_finite(entry, piece.view(dtype))
            yield entry.name, piece

    itemsize = entry.nbytes / max(1, math.prod(entry.stored_shape))
    return Step(entry, {entry.name: Slot(entry.stored_dtype, entry.stored_shape, itemsize)}, run)


def keep_fp8(module: str, matrix: StoredMatrix, dialect: str) -> tuple[list[Step], Json]:
    """Its codes as they are, and its scales as the dialect has them. Also gives its entry in the settings."""
    scheme = matrix.scheme
    empty = {
        key: torch.empty(each.shape, dtype=DTYPES[each.dtype], device="meta") for key, each in matrix.fields.items()
    }
    entry = fp8_entry(
        scheme.decode(empty), scheme.input_scale in empty, matrix.fields[scheme.scales].dtype not in FLOATS
    )

    def scales(tensors: Tensors) -> Tensors:
        weight, input_scale = scheme.decode(empty | tensors), scheme.input_factor(tensors)
        fields = fp8_scales(weight, input_scale, entry, dialect, routed=".experts." in module)
        return {f"{module}.{field}": tensor for field, tensor in fields.items()}

    def run(device: torch.device) -> Pieces:
        yield from scales(matrix.read(without=scheme.weight)).items()

    slots = {name: Slot(_NAMES[each.dtype], tuple(each.shape), each.itemsize) for name, each in scales(empty).items()}
    return [copy(matrix.weight), Step(matrix.weight, slots, run)], entry


def renamed(step: Step, rename: Callable[[str], str]) -> Step:
    def run(device: torch.device) -> Pieces:
        return ((rename(name), piece) for name, piece in step.run(device))

    return Step(step.entry, {rename(name): slot for name, slot in step.slots.items()}, run, step.group)


def copy_field(module: str, matrix: StoredMatrix, field: str) -> Step:
    """One projection's bias or unquantised weight, out of a tensor that may hold several."""

    def run(device: torch.device) -> Pieces:
        check_finite(entry, values := matrix.read_field(field).contiguous())
        yield name, values

    name, entry, shape = f"{module}.{field}", matrix.fields[field], matrix.shape[:1] if field == BIAS else matrix.shape
    return Step(entry, {name: Slot(entry.dtype, shape, DTYPES[entry.dtype].itemsize)}, run)


def round_modules(modules: dict[str, StoredMatrix], scheme: Fp4Scheme, rounder: Rounder) -> Step:
    """Modules that share a global scale, because engines multiply by them at once. Each has tensors of its own."""

    def run(device: torch.device) -> Pieces:
        for module, tensors in zip(modules, _encoded(group, scheme, rounder, device), strict=True):
            yield from ((f"{module}.{field}", tensor) for field, tensor in tensors.items())

    group = tuple(modules.values())
    slots = {
        f"{module}.{field}": slot
        for module, matrix in modules.items()
        for field, slot in _slots(scheme, rounder.input_scales, *matrix.shape).items()
    }
    return Step(group[0].weight, slots, run, group)


def round_stack(experts: Group, scheme: Fp4Scheme, rounder: Rounder) -> Step:
    """A tensor [E, K, N] that stays one, under one global scale. It stays transposed too, unless it is in blocks."""
    stem = experts[0].weight.name.removesuffix(".weight")
    slots = _slots(scheme, rounder.input_scales, *experts[0].shape, (len(experts),), not scheme.blocked)
    names = {field: stem if field == "weight" else f"{stem}_{field}" for field in slots}

    def run(device: torch.device) -> Pieces:
        for expert, tensors in enumerate(_encoded(experts, scheme, rounder, device)):
            for field, tensor in tensors.items():
                if field in scheme.widths:
                    yield names[field], tensor if scheme.blocked else tensor.view(torch.uint8).T
                elif expert == 0:
                    yield names[field], tensor

    return Step(experts[0].weight, {names[field]: slot for field, slot in slots.items()}, run, experts)


def _encoded(group: Group, scheme: Fp4Scheme, rounder: Rounder, device: torch.device) -> Iterator[Tensors]:
    for weight, input_scale in rounder.rounded(group, scheme.format, device):
        yield scheme.encode(weight) | ({} if input_scale is None else {scheme.input_scale: scheme.factor(input_scale)})


@functools.cache
def _slots(
    scheme: Fp4Scheme, input_scale: bool, rows: int, columns: int, stack: Shape = (), transposed: bool = False
) -> dict[str, Slot]:
    shapes, dtypes = scheme.shapes(rows, columns, stack, transposed), scheme.dtypes.items()
    slots = {field: Slot(dtype, shapes[field][0], DTYPES[dtype].itemsize) for field, (dtype, *_) in dtypes}
    return slots | ({scheme.input_scale: slots[scheme.global_scale]} if input_scale else {})
