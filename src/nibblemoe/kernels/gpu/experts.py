"""A layer on the GPU: the launches and the scratch memory of each plan.

    direct   up, then down with the combine inside it
    sorted   sort, up, down, combine

Values between the kernels are bfloat16 whatever the input is, since float16 would overflow on ordinary models.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

import torch

from nibblemoe.kernels import plan as plans
from nibblemoe.kernels.gpu import combine, fp8, gemv, mma, sort, wgmma
from nibblemoe.kernels.gpu.launch import Launch, Launcher, has_dependent_launch
from nibblemoe.kernels.gpu.product import Product
from nibblemoe.kernels.gpu.tokens import copy_pieces
from nibblemoe.kernels.plan import Direct, Gemv, Mma, Plan, Wgmma
from nibblemoe.kernels.records import GROUP_ROWS, STEP_COLUMNS, padded
from nibblemoe.kernels.spec import LayerSpec, Packed

launcher = cache(Launcher)


class Call(NamedTuple):
    """At most `tokens_at_once` tokens, with x in 16-byte aligned rows and the rest contiguous."""

    layer: LayerSpec
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    up: Packed
    down: Packed
    out: torch.Tensor


def run_experts(
    layer: LayerSpec, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, up: Packed, down: Packed
) -> torch.Tensor:
    index = x.get_device()
    if index != torch.cuda.current_device():
        with torch.cuda.device(index):
            return run_experts(layer, x, ids, weights, up, down)
    out = x.new_empty(x.shape)
    tokens, top_k = ids.shape
    if tokens == 0:
        return out
    gpu, most = launcher(index), plans.tokens_at_once(layer, top_k)
    plan = plans.choose(layer, tokens, top_k, gpu.arch, x.dtype == torch.float16)
    whole = x, ids, weights, out
    parts = [whole] if tokens <= most else zip(*(t.tensor_split(-(-tokens // most)) for t in whole), strict=True)
    for rows, chosen, chosen_weights, target in parts:
        call = Call(layer, _aligned(rows), chosen.contiguous(), chosen_weights.contiguous(), up, down, target)
        gpu.run(launches(call, plan, gpu.arch, gpu.processors))
    return out


def _aligned(x: torch.Tensor) -> torch.Tensor:
    row_stride, column_stride = x.stride()
    if column_stride != 1 or row_stride % 8 or row_stride >> 34 or x.data_ptr() % 16:
        return x.new_empty(x.shape).copy_(x)
    return x


def warm_up(
    layer: LayerSpec, up: Packed, down: Packed, max_tokens: int, top_ks: Iterable[int], dtype: torch.dtype
) -> None:
    with torch.cuda.device(up.weights.device):
        gpu = launcher(up.weights.get_device())
        gpu.prepare(
            launch
            for top_k in top_ks
            for ids_dtype in (torch.int32, torch.int64)
            for weights_dtype in (torch.float32, dtype)
            for launch in possible_launches(
                layer, up, down, max_tokens, top_k, (dtype, ids_dtype, weights_dtype), gpu.arch
            )
        )


def possible_launches(
    layer: LayerSpec, up: Packed, down: Packed, max_tokens: int, top_k: int, dtypes: tuple[torch.dtype, ...], arch: int
) -> Iterator[Launch]:
    """On meta tensors, a launch of every binary that calls with these dtypes of x, ids and weights can need."""
    seen = set()
    for tokens in range(1, min(max_tokens, plans.largest_threshold(layer, top_k)) + 1):
        plan = plans.choose(layer, tokens, top_k, arch, dtypes[0] == torch.float16)
        if plan not in seen:
            seen.add(plan)
            shapes = (tokens, layer.hidden), (tokens, top_k), (tokens, top_k)
            x, ids, weights = (torch.empty(s, dtype=d, device="meta") for s, d in zip(shapes, dtypes, strict=True))
            yield from launches(Call(layer, x, ids, weights, up, down, x), plan, arch, 1)


def launches(call: Call, plan: Plan, arch: int, processors: int) -> list[Launch]:
    """Allocate the call's scratch memory and list its launches."""
    chained = has_dependent_launch(arch)
    return _direct(call, plan, chained) if isinstance(plan, Direct) else _sorted(call, plan, chained, processors)


class _Side(NamedTuple):
    """One of the two products, in padded sizes."""

    product: Product
    rows: int
    columns: int


@lru_cache(maxsize=1024)
def _sides(layer: LayerSpec) -> tuple[_Side, _Side]:
    block, hidden, inner = layer.up.format.block, padded(layer.hidden), padded(layer.inner)
    up = _Side(Product(block, layer.wide_up, layer.gated, layer.activation), inner * layer.up.matrices, hidden)
    return up, _Side(Product(block, layer.wide_down, False, None), hidden, inner)


def _direct(call: Call, plan: Direct, chained: bool) -> list[Launch]:
    layer, x, ids, weights, up, down, out = call
    (tokens, top_k), (first, second) = ids.shape, _sides(layer)
    inner = x.new_empty((tokens * top_k, second.columns), dtype=torch.bfloat16)
    before, after = (weights, None) if layer.weight_on_input else (None, weights)
    return [
        Launch(
            gemv.direct_up,
            (first.rows // (16 * plan.up.tiles), tokens * top_k, 1),
            plan.up.split,
            (x, *up, ids, before, inner, layer.experts, top_k, x.stride(0) // 8),
            (first.rows, layer.hidden, first.product, plan.up, chained),
        ),
        Launch(
            gemv.direct_down,
            (second.rows // (16 * plan.down.tiles), tokens, 1),
            plan.down.split << (top_k - 1).bit_length(),
            (inner, *down, ids, after, out, layer.experts, top_k, layer.hidden),
            (second.rows, second.columns, second.product, plan.down, chained),
        ),
    ]


class _Order(NamedTuple):
    """What the sort writes; see `sort`."""

    sources: torch.Tensor
    input_weights: torch.Tensor | None
    places: torch.Tensor
    tiles: torch.Tensor
    x_copy: torch.Tensor | None


def _sort(call: Call, tiling: sort.Tiling, copy_x: bool, chained: bool) -> tuple[Launch, _Order]:
    layer, x, ids = call.layer, call.x, call.ids
    (tokens, top_k), pairs, width = ids.shape, ids.numel(), padded(layer.hidden)
    capacity = min(pairs, layer.experts + pairs // tiling.width)
    order = _Order(
        x.new_empty(pairs, dtype=torch.int32),
        x.new_empty(pairs, dtype=torch.float32) if layer.weight_on_input else None,
        x.new_empty(pairs, dtype=torch.int32),
        x.new_empty(capacity, dtype=torch.int64),
        x.new_empty((tokens, width)) if copy_x else None,
    )
    bins = max(sort.FEWEST_BINS, 1 << (layer.experts - 1).bit_length())
    programs = 1 + -(-pairs // sort.CHUNK.value) + (copy_pieces(tokens, width) if copy_x else 0)
    inputs = ids, call.weights if layer.weight_on_input else None, x if copy_x else None
    sizes = tokens, top_k, layer.experts, capacity, x.stride(0) // 8, layer.hidden // 16
    return Launch(sort.sort_pairs, (programs, 1, 1), sort.WARPS, (*inputs, *order, *sizes), (bins, tiling, chained)), order


def _round(
    rows: torch.Tensor, places: torch.Tensor, input_weights: torch.Tensor | None, is_sorted: bool, chained: bool
) -> tuple[Launch, torch.Tensor, torch.Tensor]:
    """The launch that rounds a product's input to FP8, the rounded rows, and each place's scale."""
    count, columns = rows.shape
    rounded = rows.new_empty((count, padded(columns)), dtype=torch.float8_e4m3fn)
    scales = rows.new_empty(places.shape, dtype=torch.float32)
    sizes = count, places.shape[0] // count, rows.stride(0) // 8, columns // 16
    arguments = rows, places, input_weights, rounded, scales, *sizes
    launch = Launch(fp8.round_rows, (-(-count // fp8.WARPS), 1, 1), fp8.WARPS, arguments, (is_sorted, chained))
    return launch, rounded, scales


def _sorted(call: Call, plan: Gemv | Wgmma | Mma, chained: bool, processors: int) -> list[Launch]:
    layer, x, (tokens, top_k) = call.layer, call.x, call.ids.shape
    if isinstance(plan, Wgmma):
        tiling = sort.Tiling(plan.widths[-1], plan.unit)
    else:
        tiling = sort.Tiling(*[plan.up.width if isinstance(plan, Gemv) else plan.width] * 2)
    rounds = not isinstance(plan, Gemv) and plan.fp8
    sorting, order = _sort(call, tiling, not isinstance(plan, Gemv) and not rounds, chained)
    result = [sorting]
    capacity = order.tiles.shape[0]
    source = x if order.x_copy is None else order.x_copy
    sources, input_weights = order.sources, order.input_weights
    for side, packed in zip(_sides(layer), (call.up, call.down), strict=True):
        target = x.new_empty((tokens * top_k, side.rows // side.product.matrices), dtype=torch.bfloat16)
        if rounds:
            rounding, source, input_weights = _round(source, order.places, input_weights, sources is None, chained)
            result.append(rounding)
        tensors = source, *packed, sources, input_weights, order.tiles, target
        groups, steps = side.rows // GROUP_ROWS, side.columns // STEP_COLUMNS
        if isinstance(plan, Gemv):
            stream = plan.up if packed is call.up else plan.down
            grid = side.rows // (16 * stream.tiles), capacity, 1
            constants = side.rows, source.shape[1], side.product, stream, chained
            result.append(Launch(gemv.sorted_gemv, grid, stream.split, (*tensors, source.stride(0) // 8), constants))
        elif isinstance(plan, Wgmma):
            grid = min(processors * plan.resident, capacity * -(-groups // wgmma.GROUPS)), 1, 1
            arguments = *tensors, groups, steps, capacity
            result.append(Launch(wgmma.wgmma_gemm, grid, wgmma.WARPS, arguments, (replace(side.product, wide=2) if plan.ablate else side.product, plan), 168 if plan.resident == 1 else 80))
        else:
            grid = -(-groups // mma.GROUPS), capacity, 1
            arguments = *tensors, groups, steps
            result.append(Launch(mma.mma_gemm, grid, mma.WARPS, arguments, (side.product, plan.width, chained)))
        source, sources, input_weights = target, None, None
    grid = tokens * -(-layer.hidden // combine.COLUMNS), 1, 1
    arguments = source, order.places, None if layer.weight_on_input else call.weights, call.out, layer.hidden // 16
    return [*result, Launch(combine.combine, grid, combine.WARPS, arguments, (top_k, combine.COLUMNS, chained))]
