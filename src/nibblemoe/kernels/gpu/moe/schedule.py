"""The launches and the scratch memory of each plan.

    direct   up, then down with the combine inside it
    sorted   sort, up, down, combine; in FP8 and in w4a4, each GEMM's input is rounded just before it

Values between the kernels are bfloat16 whatever the input is, since float16 would overflow on ordinary models.
"""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch

from nibblemoe.kernels.gpu.gemm import gemv
from nibblemoe.kernels.gpu.gemm.common import GemmSpec
from nibblemoe.kernels.gpu.gemm.dispatch import Gemm, Input, allocate_input, gemm_launch
from nibblemoe.kernels.gpu.moe import combine, sort
from nibblemoe.kernels.gpu.moe.tokens import copy_pieces
from nibblemoe.kernels.gpu.quant import fp8, inputs
from nibblemoe.kernels.gpu.runtime.launch import Gpu, Launch
from nibblemoe.kernels.layouts.records import padded
from nibblemoe.kernels.spec import LayerSpec, Packed
from nibblemoe.kernels.tuning.fp4 import Direct, Gemv, Mma, Plan, Sorted, Wgmma


class Call(NamedTuple):
    """At most `tokens_at_once` tokens, with x in 16-byte aligned rows and the rest contiguous."""

    layer: LayerSpec
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    up: Packed
    down: Packed
    out: torch.Tensor


class _Order(NamedTuple):
    """What the sort writes."""

    row_to_token: torch.Tensor
    input_weights: torch.Tensor | None
    pair_to_row: torch.Tensor
    tiles: torch.Tensor
    x_copy: torch.Tensor | None


def launches(call: Call, plan: Plan, arch: int, num_sms: int) -> list[Launch]:
    """Allocate the call's scratch memory and list its launches."""
    gpu = Gpu(arch, num_sms)
    return _direct(call, plan, gpu.chained) if isinstance(plan, Direct) else _sorted(call, plan, gpu)


@lru_cache(maxsize=1024)
def _gemms(layer: LayerSpec) -> tuple[Gemm, Gemm]:
    block, hidden, inner = layer.up.format.block, padded(layer.hidden), padded(layer.inner)
    up = GemmSpec(block, layer.full_range_up, layer.gated, layer.activation)
    down = GemmSpec(block, layer.full_range_down, False, None)
    return Gemm(up, inner * up.matrices, layer.hidden), Gemm(down, hidden, inner)


def _direct(call: Call, plan: Direct, chained: bool) -> list[Launch]:
    layer, x, ids, weights, up, down, out = call
    (tokens, top_k), (first, second) = ids.shape, _gemms(layer)
    inner = x.new_empty((tokens * top_k, second.columns), dtype=torch.bfloat16)
    before, after = (weights, None) if layer.weight_on_input else (None, weights)
    return [
        Launch(
            gemv.direct_up,
            (first.rows // (16 * plan.up.m_tiles), tokens * top_k, 1),
            plan.up.split_k,
            (x, *up[:3], ids, before, inner, layer.experts, top_k, x.stride(0) // 8),
            (first.rows, layer.hidden, first.spec, plan.up, chained),
        ),
        Launch(
            gemv.direct_down,
            (second.rows // (16 * plan.down.m_tiles), tokens, 1),
            plan.down.split_k << (top_k - 1).bit_length(),
            (inner, *down[:3], ids, after, out, layer.experts, top_k, layer.hidden),
            (second.rows, second.columns, second.spec, plan.down, chained),
        ),
    ]


def _sorted(call: Call, plan: Sorted, gpu: Gpu) -> list[Launch]:
    to_fp4, to_fp8 = call.layer.precision == "w4a4", isinstance(plan, Wgmma | Mma) and plan.fp8
    sorting, order = _sort(call, plan, not (isinstance(plan, Gemv) or to_fp4 or to_fp8), gpu.chained)
    result = [sorting]
    given = Input(call.x if order.x_copy is None else order.x_copy, order.row_to_token, order.input_weights)
    for gemm, packed in zip(_gemms(call.layer), (call.up, call.down), strict=True):
        if to_fp4:
            rounding, given = _quantize_to_fp4(call, gemm, packed, given, order.pair_to_row, plan, gpu.chained)
            result.append(rounding)
        elif to_fp8:
            rounding, given = _quantize_to_fp8(given, order.pair_to_row, gpu.chained)
            result.append(rounding)
        out = call.x.new_empty((call.ids.numel(), gemm.rows // gemm.spec.matrices), dtype=torch.bfloat16)
        result.append(gemm_launch(gpu, gemm, packed, given, order.tiles, out, plan))
        given = Input(out)
    return [*result, _combine(call, given.rows, order.pair_to_row, gpu.chained)]


def _sort(call: Call, plan: Sorted, copy_x: bool, chained: bool) -> tuple[Launch, _Order]:
    layer, x, ids = call.layer, call.x, call.ids
    (tokens, top_k), pairs, width = ids.shape, ids.numel(), padded(layer.hidden)
    capacity = min(pairs, layer.experts + pairs // plan.tiling.width)
    order = _Order(
        x.new_empty(pairs, dtype=torch.int32),
        x.new_empty(pairs, dtype=torch.float32) if layer.weight_on_input else None,
        x.new_empty(pairs, dtype=torch.int32),
        x.new_empty(capacity, dtype=torch.int64),
        x.new_empty((tokens, width)) if copy_x else None,
    )
    programs = 1 + -(-pairs // sort.CHUNK.value) + (copy_pieces(tokens, width) if copy_x else 0)
    given = ids, call.weights if layer.weight_on_input else None, x if copy_x else None
    sizes = tokens, top_k, layer.experts, capacity, x.stride(0) // 8, layer.hidden // 16
    constants = max(sort.FEWEST_BINS, 1 << (layer.experts - 1).bit_length()), plan.tiling, chained
    return Launch(sort.sort_pairs, (programs, 1, 1), sort.WARPS, (*given, *order, *sizes), constants), order


def _quantize_to_fp4(
    call: Call, gemm: Gemm, packed: Packed, given: Input, pair_to_row: torch.Tensor, plan: Sorted,
    chained: bool,
) -> tuple[Launch, Input]:  # fmt: skip
    """Each pair has a row of its own, since the scale is its expert's."""
    is_sorted, pairs = given.row_to_token is None, call.ids.numel()
    form, rounded = allocate_input(call.x, pairs, gemm, plan, rounds=True)
    form = replace(form, was_permuted=is_sorted and form.permuted)
    sources = given.rows, call.ids, pair_to_row, None if given.weights is None else call.weights, packed.input_scales
    sizes = call.ids.shape[1], given.rows.stride(0) // 8
    arguments = *sources, rounded.rows, rounded.scales, rounded.weights, *sizes
    return Launch(inputs.prepare_pairs, (pairs, 1, 1), form.warps, arguments, (form, is_sorted, chained)), rounded


def _quantize_to_fp8(given: Input, pair_to_row: torch.Tensor, chained: bool) -> tuple[Launch, Input]:
    count, columns = given.rows.shape
    rounded = pair_to_row.new_empty((count, padded(columns)), dtype=torch.float8_e4m3fn)
    scales = pair_to_row.new_empty(pair_to_row.shape, dtype=torch.float32)
    sizes = count, pair_to_row.shape[0] // count, given.rows.stride(0) // 8, columns // 16
    arguments = given.rows, pair_to_row, given.weights, rounded, scales, *sizes
    launch = Launch(
        fp8.quantize_rows, (-(-count // fp8.WARPS), 1, 1), fp8.WARPS, arguments, (given.row_to_token is None, chained)
    )
    return launch, Input(rounded, given.row_to_token, scales)


def _combine(call: Call, rows: torch.Tensor, pair_to_row: torch.Tensor, chained: bool) -> Launch:
    layer, (tokens, top_k) = call.layer, call.ids.shape
    grid = tokens * -(-layer.hidden // combine.COLUMNS), 1, 1
    arguments = rows, pair_to_row, None if layer.weight_on_input else call.weights, call.out, layer.hidden // 16
    return Launch(combine.combine, grid, combine.WARPS, arguments, (top_k, combine.COLUMNS, chained))
