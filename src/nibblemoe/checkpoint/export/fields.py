"""Weights that are in memory, as the named tensors that `save_pretrained` writes. Names start below their module."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from nibblemoe.checkpoint.declare import Json
from nibblemoe.checkpoint.export.fp8 import fp8_scales
from nibblemoe.checkpoint.models.families import Family
from nibblemoe.checkpoint.schemes import BIAS, FP8, MODELOPT, Fp4Scheme, Tensors
from nibblemoe.formats.fp8 import Fp8Matrix
from nibblemoe.layers.store import Projection
from nibblemoe.layers.unpacked import Matrix

_ROLES = ("gate", "up", "down")


def is_calibrated(projection: Projection) -> bool:
    return projection.input_scale is not None and bool(projection.input_scale.all())


def fp4_fields(projection: Projection, scheme: Fp4Scheme) -> Tensors:
    fields = scheme.encode(projection.weight)
    if projection.bias is not None:
        fields[BIAS] = projection.bias
    if projection.input_scale is not None and projection.input_scale > 0:
        fields[scheme.input_scale] = scheme.factor(projection.input_scale)
    return fields


def fp4_apart(stacks: Mapping[str, Projection], scheme: Fp4Scheme, spellings: Mapping[str, str]) -> Tensors:
    return {
        f"{expert}.{spellings[role]}.{field}": tensor.clone()  # safetensors refuses tensors that share memory
        for role, stack in stacks.items()
        for expert in range(stack.weight.shape[0])
        for field, tensor in fp4_fields(stack[expert], scheme).items()
    }


def fp4_fused(stacks: Mapping[str, Projection], scheme: Fp4Scheme) -> Tensors:
    gate, up, down = (fp4_fields(stacks[role], scheme) for role in _ROLES)
    interleaved = {f"gate_up_proj_{field}": torch.stack([gate[field], up[field]], 2).flatten(1, 2) for field in gate}
    return interleaved | {f"down_proj_{field}": tensor for field, tensor in down.items()}


def stacked_fields(experts: list[dict[str, Matrix]], family: Family) -> Tensors:
    """Unquantised experts as transformers holds them."""
    fields: Tensors = {}
    for key, suffix in ("weight", ""), (BIAS, "_bias"):
        if getattr(experts[0]["up"], key) is not None:
            gate, up, down = (torch.stack([getattr(each[role], key).cpu() for each in experts]) for role in _ROLES)
            stacks = {"gate_up_proj": torch.stack([gate, up], 1 + family.interleaved).flatten(1, 2), "down_proj": down}
            fields |= {
                name + suffix: each.mT if family.transposed and not suffix else each for name, each in stacks.items()
            }
    return fields


def matrix_fields(matrices: Mapping[str, Matrix], entry: Json | None = None) -> Tensors:
    """Unquantised matrices, or FP8 ones under their `entry`. A key is what precedes the matrix's fields."""
    tensors: Tensors = {}
    for stem, matrix in matrices.items():
        if isinstance(weight := matrix.weight, Fp8Matrix):
            assert entry is not None
            fields = {FP8.weight: weight.codes, **fp8_scales(weight, matrix.input_scale, entry, MODELOPT, bool(stem))}
        else:
            fields = {"weight": weight}
        fields |= {} if matrix.bias is None else {BIAS: matrix.bias}
        tensors |= {stem + key: tensor.to("cpu", copy=True) for key, tensor in fields.items()}
    return tensors


def table_fields(table: Fp8Matrix, pieces: Sequence[int]) -> Tensors:
    """An FP8 embedding under one scale, whole or in pieces of so many rows."""
    if not pieces:
        return {FP8.weight: table.codes, FP8.scales: table.scales.reshape(())}
    # Through NumPy each piece has a storage of its own, as safetensors demands, and is still no copy.
    parts = (torch.from_numpy(part.numpy()) for part in table.codes.view(torch.uint8).cpu().split(list(pieces)))
    fields = {f"shard_{number}.{FP8.weight}": part.view(table.codes.dtype) for number, part in enumerate(parts)}
    return fields | {FP8.scales: table.scales.reshape(1)}
