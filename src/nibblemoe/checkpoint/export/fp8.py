"""An FP8 matrix as each dialect stores it. No code or scale changes its value; a scale may be repeated."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch

from nibblemoe.checkpoint import declare
from nibblemoe.checkpoint.declare import FP8_BLOCK, FP8_BLOCKS, FP8_ROWS, FP8_STATIC, MXFP8
from nibblemoe.checkpoint.schemes import FP8, MODELOPT, Tensors
from nibblemoe.formats.fp8 import Fp8Matrix
from nibblemoe.layers.unpacked import Matrix

MX_BLOCK = (1, 32)


def fp8_entry(weight: Fp8Matrix, calibrated: bool, powers_of_two: bool) -> declare.Json:
    """Its entry in ModelOpt's `quantized_layers`, from its shapes alone. A `calibrated` one has an input scale.

    To engines, one scale for a matrix promises an input scale too. Without that, each row gets a copy of it.
    """
    single = weight.scales.numel() == 1
    if single and calibrated:
        return {"quant_algo": FP8_STATIC}
    if weight.block == MX_BLOCK and powers_of_two:
        return {"quant_algo": MXFP8, "group_size": MX_BLOCK[1]}
    if weight.block == (1, weight.codes.shape[1]) or (single and weight.block != FP8_BLOCK):
        return {"quant_algo": FP8_ROWS}
    return {"quant_algo": FP8_BLOCKS, "block_structure": list(weight.block)}


def fp8_scales(
    weight: Fp8Matrix, input_scale: torch.Tensor | None, entry: declare.Json, dialect: str, routed: bool
) -> Tensors:
    """The fields beside the codes. In ModelOpt's dialect, engines take a `routed` expert's blocks as DeepSeek's."""
    scales, rows, modelopt = weight.scales, len(weight.codes), dialect == MODELOPT
    if entry["quant_algo"] == FP8_STATIC:
        fields = {FP8.scales: scales, FP8.input_scale: input_scale}
        return {field: each.reshape(() if modelopt else (1,)) for field, each in fields.items() if each is not None}
    if entry["quant_algo"] == MXFP8:
        return {FP8.scales: scales.to(torch.float8_e8m0fnu).view(torch.uint8)}
    if entry["quant_algo"] == FP8_ROWS:
        return {FP8.scales: scales.expand(rows, 1).reshape((rows,) if modelopt else (rows, 1))}
    for axis, size in enumerate(entry["block_structure"]):
        starts = torch.arange(0, weight.shape[axis], size, device=scales.device)
        scales = scales.index_select(axis, starts // weight.block[axis])
    if modelopt and routed:
        return {"weight_scale_inv": scales}
    return {FP8.scales: scales[:, None, :, None] if modelopt else scales}


def fp8_entries(modules: Mapping[str, list[Matrix]]) -> dict[str, declare.Json]:
    """For modules of one matrix or of many. A reader tells blocks apart only by shapes, so all get the same block."""
    entries, blocked = {}, list[Fp8Matrix]()
    for module, matrices in modules.items():
        weights = [
            (each.weight, each.input_scale is not None) for each in matrices if isinstance(each.weight, Fp8Matrix)
        ]
        first, *rest = (fp8_entry(weight, calibrated, _is_exact_in_e8m0(weight)) for weight, calibrated in weights)
        if first["quant_algo"] != FP8_BLOCKS and all(other == first for other in rest):
            entries[module] = first
        else:
            blocked += (weight for weight, _ in weights)
    block = [
        math.gcd(*(each.block[axis] for each in blocked if each.block[axis] < each.shape[axis])) or usual
        for axis, usual in enumerate(FP8_BLOCK)
    ]
    return {module: entries.get(module, {"quant_algo": FP8_BLOCKS, "block_structure": block}) for module in modules}


def _is_exact_in_e8m0(weight: Fp8Matrix) -> bool:
    return weight.scales.to(torch.float8_e8m0fnu).float().equal(weight.scales)
