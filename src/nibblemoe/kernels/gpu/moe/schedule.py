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
from nibblemoe.kernels.gpu.gemm.common import Factor, GemmSpec
from nibblemoe.kernels.gpu.gemm.dispatch import Gemm, Input, allocate_input, gemm_launch
from nibblemoe.kernels.gpu.lora.step import shrink_launch
from nibblemoe.kernels.gpu.moe import combine, sort
from nibblemoe.kernels.gpu.moe.tokens import copy_pieces
from nibblemoe.kernels.gpu.quant import fp8, inputs
from nibblemoe.kernels.gpu.runtime.launch import Launch
from nibblemoe.kernels.layouts.records import padded
from nibblemoe.kernels.spec import LayerSpec, LowRank, Packed
from nibblemoe.kernels.tuning.device import Gpu
from nibblemoe.kernels.tuning.plans import Direct, Mma, Plan, Sorted, Wgmma


class Call(NamedTuple):
    """At most `tokens_at_once` tokens, with x in 16-byte aligned rows and the rest contiguous."""

    layer: LayerSpec
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    up: Packed
    down: Packed
    out: torch.Tensor
    slots: torch.Tensor | None = None  # [E]: where among the weights each expert's are, if they are in a cache
    updates: tuple[LowRank | None, LowRank | None] = None, None  # of up and of down, for the direct plan


class _Order(NamedTuple):
    """What the sort writes."""

    row_to_token: torch.Tensor
    input_weights: torch.Tensor | None
    pair_to_row: torch.Tensor
    tiles: torch.Tensor
    x_copy: torch.Tensor | None


class Schedule(NamedTuple):
    """A call's launches, and the scratch memory that holds the values between its GEMMs once they have run."""

    launches: list[Launch]
    activations: torch.Tensor  # [pairs, padded I], before any rounding
    pair_to_row: torch.Tensor | None = None  # where a pair's activations are, if they are sorted
    permuted: bool = False  # their columns are in the order of `moe.tokens`


def schedule(gpu: Gpu, call: Call, plan: Plan) -> Schedule:
    return _direct(call, plan) if isinstance(plan, Direct) else _sorted(gpu, call, plan)


@lru_cache(maxsize=1024)
def _gemms(layer: LayerSpec) -> tuple[Gemm, Gemm]:
    block, hidden, inner = layer.up.format.block, padded(layer.hidden), padded(layer.inner)
    up = GemmSpec(block, layer.full_range_up, layer.gated, layer.activation.curve)
    down = GemmSpec(block, layer.full_range_down, False, None)
    return Gemm(up, inner * up.matrices, layer.hidden), Gemm(down, hidden, inner)


def _direct(call: Call, plan: Direct) -> Schedule:
    layer, x, ids, weights, up, down, out, slots, updates = call
    (tokens, top_k), (first, second) = ids.shape, _gemms(layer)
    inner = x.new_empty((tokens * top_k, second.columns), dtype=torch.bfloat16)
    before, after = (weights, None) if layer.weight_on_input else (None, weights)
    ahead_of_up, of_up, first = _adapt(call, x, first, updates[0], before)
    ahead_of_down, of_down, second = _adapt(call, inner, second, updates[1], None)
    gate_up = Launch(
        gemv.direct_up,
        (first.rows // (16 * plan.up.m_tiles), tokens * top_k, 1),
        plan.up.split_k,
        (x, *up[:3], slots, ids, before, *of_up, inner, layer.experts, top_k, x.stride(0) // 8),
        (first.rows, layer.hidden, first.spec, plan.up),
        ("b",),
    )
    down_and_combine = Launch(
        gemv.direct_down,
        (second.rows // (16 * plan.down.m_tiles), tokens, 1),
        plan.down.split_k << (top_k - 1).bit_length(),
        (inner, *down[:3], slots, ids, after, *of_down, out, layer.experts, top_k, layer.hidden),
        (second.rows, second.columns, second.spec, plan.down),
        ("b",),
        last=True,
    )
    return Schedule([*ahead_of_up, gate_up, *ahead_of_down, down_and_combine], inner)


def _adapt(
    call: Call, rows: torch.Tensor, gemm: Gemm, update: LowRank | None, weights: torch.Tensor | None
) -> tuple[list[Launch], tuple[torch.Tensor | None, ...], Gemm]:
    """What a GEMM's update needs ahead of it, its t and its B, and the GEMM that applies those."""
    if update is None:
        return [], (None, None), gemm
    thin = rows.new_empty((call.ids.numel(), update.a.shape[1]), dtype=torch.float32)
    gemm = gemm._replace(spec=replace(gemm.spec, update=Factor.of(update.b.mT, update.interleaved)))
    return [shrink_launch(rows, update, call.ids, weights, thin, rows is call.x)], (thin, update.b), gemm


def _sorted(gpu: Gpu, call: Call, plan: Sorted) -> Schedule:
    staged = isinstance(plan, Wgmma | Mma)
    to_fp4, to_fp8 = call.layer.precision == "w4a4", getattr(plan, "fp8", False)
    sorting, order = _sort(call, plan, copy_x=staged and not (to_fp4 or to_fp8))
    launches, outputs = [sorting], []
    given = Input(call.x if order.x_copy is None else order.x_copy, order.row_to_token, order.input_weights)
    for gemm, packed in zip(_gemms(call.layer), (call.up, call.down), strict=True):
        if to_fp4:
            rounding, given = _quantize_to_fp4(call, gemm, packed, given, order.pair_to_row, plan)
            launches.append(rounding)
        elif to_fp8:
            rounding, given = _quantize_to_fp8(given, order.pair_to_row)
            launches.append(rounding)
        outputs.append(call.x.new_empty((call.ids.numel(), gemm.rows // gemm.spec.matrices), dtype=torch.bfloat16))
        launches.append(gemm_launch(gpu, gemm, packed, given, order.tiles, outputs[-1], plan, call.slots))
        given = Input(outputs[-1])
    launches.append(_combine(call, given.rows, order.pair_to_row))
    return Schedule(launches, outputs[0], order.pair_to_row, staged)


def _sort(call: Call, plan: Sorted, copy_x: bool) -> tuple[Launch, _Order]:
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
    constants = max(sort.FEWEST_BINS, 1 << (layer.experts - 1).bit_length()), plan.tiling
    return Launch(sort.sort_pairs, (programs, 1, 1), sort.WARPS, (*given, *order, *sizes), constants), order


def _quantize_to_fp4(
    call: Call, gemm: Gemm, packed: Packed, given: Input, pair_to_row: torch.Tensor, plan: Sorted
) -> tuple[Launch, Input]:
    """Each pair has a row of its own, since the scale is its expert's."""
    is_sorted, pairs = given.row_to_token is None, call.ids.numel()
    form, rounded = allocate_input(call.x, pairs, gemm, plan, rounds=True)
    form = replace(form, was_permuted=is_sorted and form.permuted)
    sources = given.rows, call.ids, pair_to_row, None if given.weights is None else call.weights, packed.input_scales
    sizes = call.ids.shape[1], given.rows.stride(0) // 8
    arguments = *sources, rounded.rows, rounded.scales, rounded.weights, *sizes
    return Launch(inputs.prepare_pairs, (pairs, 1, 1), form.warps, arguments, (form, is_sorted)), rounded


def _quantize_to_fp8(given: Input, pair_to_row: torch.Tensor) -> tuple[Launch, Input]:
    count, columns = given.rows.shape
    rounded = pair_to_row.new_empty((count, padded(columns)), dtype=torch.float8_e4m3fn)
    scales = pair_to_row.new_empty(pair_to_row.shape, dtype=torch.float32)
    sizes = count, pair_to_row.shape[0] // count, given.rows.stride(0) // 8, columns // 16
    arguments = given.rows, pair_to_row, given.weights, rounded, scales, *sizes
    grid, constants = (-(-count // fp8.WARPS), 1, 1), (given.row_to_token is None,)
    return Launch(fp8.quantize_rows, grid, fp8.WARPS, arguments, constants), Input(rounded, given.row_to_token, scales)


def _combine(call: Call, rows: torch.Tensor, pair_to_row: torch.Tensor) -> Launch:
    layer, (tokens, top_k) = call.layer, call.ids.shape
    grid = tokens * -(-layer.hidden // combine.COLUMNS), 1, 1
    arguments = rows, pair_to_row, None if layer.weight_on_input else call.weights, call.out, layer.hidden // 16
    constants = combine.slots_for(top_k), combine.COLUMNS
    return Launch(combine.combine, grid, combine.WARPS, (*arguments, top_k), constants, last=True)
