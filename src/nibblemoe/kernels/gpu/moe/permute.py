"""A stable sort of pairs by expert in one launch, and the copies of tokens to sorted rows and back.

The FP4 layer's own sort leaves an expert's pairs in any order. Here each expert has programs of its own, which read
all the ids, so the order is fixed and no program waits for another.
"""

import torch
import triton
import triton.language as tl

from nibblemoe.kernels.gpu.runtime import launch, pdl
from nibblemoe.kernels.gpu.runtime.launch import Launch
from nibblemoe.kernels.gpu.runtime.strides import alignment, as_rows, power_of_two, row_strides
from nibblemoe.kernels.tuning.device import Gpu

COLUMNS, WARPS = 1024, 4  # of a program that copies
_FEW_PAIRS = 512


@triton.jit
def _load_experts(ids: tl.tensor, pair: tl.tensor, end: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """E for an id outside [0, E), and E + 1 from `end` on."""
    expert = tl.load(ids + pair, pair < end)
    expert = tl.where((expert >= 0) & (expert < experts), expert, experts).to(tl.int32)
    return tl.where(pair < end, expert, experts + 1)


@triton.jit
def sort_stably(
    ids: tl.tensor, pair_to_row: tl.tensor, row_to_pair: tl.tensor, counts: tl.tensor, offsets: tl.tensor,
    pairs: tl.tensor, share: tl.tensor, CHUNK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Program (e, p) places expert e's pairs among the p-th `share` of all. Expert E has the pairs with no row."""
    expert, experts, start = tl.program_id(0), tl.num_programs(0) - 1, tl.program_id(1) * share
    earlier, own = tl.zeros([CHUNK], tl.int32), tl.zeros([CHUNK], tl.int32)
    pdl.wait(PDL)
    for first in range(0, pairs, CHUNK):
        found = _load_experts(ids, first + tl.arange(0, CHUNK), pairs, experts)
        earlier += (found < expert + (first < start).to(tl.int32)).to(tl.int32)
        own += (found == expert).to(tl.int32)
    row, count = tl.sum(earlier, 0), tl.sum(own, 0)
    if start == 0:
        tl.store(offsets + expert, row)
        tl.store(counts + expert, count, expert < experts)
    if count > 0:
        for first in range(start, tl.minimum(start + share, pairs), CHUNK):
            pair = first + tl.arange(0, CHUNK)
            mine = _load_experts(ids, pair, pairs, experts) == expert
            place = row + tl.cumsum(mine.to(tl.int32), 0) - 1
            tl.store(pair_to_row + pair, tl.where(expert < experts, place, -1), mine)
            tl.store(row_to_pair + place, tl.where(expert < experts, pair, -1), mine)
            row += tl.sum(mine.to(tl.int32), 0)


@triton.jit
def expand_rows(
    x: tl.tensor, row_to_pair: tl.tensor, out: tl.tensor,
    rows: tl.tensor, tokens: tl.tensor, x_stride: tl.tensor,
    H: tl.constexpr, TOP_K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    UNIT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    ACROSS: tl.constexpr = (H + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    pdl.wait(PDL)
    pair = tl.load(row_to_pair + row, row < rows, -1)[:, None]
    token = (pair // TOP_K).to(tl.int64)
    values = tl.load(x + token * x_stride * UNIT + column, (pair >= 0) & (token < tokens) & (column < H), 0.0)
    tl.store(out + row[:, None] * H + column, values, (row < rows)[:, None] & (column < H))


@triton.jit
def combine_rows(
    rows: tl.tensor, pair_to_row: tl.tensor, routing_weights: tl.tensor, out: tl.tensor,
    count: tl.tensor, stride: tl.tensor,
    H: tl.constexpr, TOP_K: tl.constexpr, COLUMNS: tl.constexpr, UNIT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Unlike the FP4 layer's combine, this trusts neither the rows' width nor the indices."""
    ACROSS: tl.constexpr = (H + COLUMNS - 1) // COLUMNS
    token = (tl.program_id(0) // ACROSS).to(tl.int64)
    column = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    pdl.wait(PDL)
    for slot in tl.range(TOP_K, loop_unroll_factor=min(max(TOP_K, 1), 16)):
        row = tl.load(pair_to_row + token * TOP_K + slot).to(tl.int64)
        weight = tl.load(routing_weights + token * TOP_K + slot).to(tl.float32)
        known = (row >= 0) & (row < count)
        values = tl.load(rows + row * stride * UNIT + column, known & (column < H), 0.0)
        total += values.to(tl.float32) * tl.where(known, weight, 0.0)
    tl.store(out + token * H + column, total, column < H)


def schedule_sort(gpu: Gpu, ids: torch.Tensor, *order: torch.Tensor, last: bool = True) -> list[Launch]:
    """`order` is pair_to_row, row_to_pair, counts and offsets."""
    pairs, bins = ids.numel(), len(order[3])
    chunk, warps = (128, 1) if pairs <= _FEW_PAIRS else (4096, 8)
    chunks = max(-(-pairs // chunk), 1)
    share = -(-chunks // max(2 * gpu.num_sms // bins, 1))
    grid = bins, -(-chunks // share), 1
    return [Launch(sort_stably, grid, warps, (ids, *order, pairs, share * chunk), (chunk,), last=last)]


def schedule_expand(
    gpu: Gpu, x: torch.Tensor, row_to_pair: torch.Tensor, top_k: int, out: torch.Tensor
) -> list[Launch]:
    (rows, hidden), (unit, unaligned) = out.shape, alignment(x=x)
    columns = min(power_of_two(hidden), COLUMNS)
    together = 2 * COLUMNS // columns
    grid = -(-rows // together) * -(-hidden // columns), 1, 1
    arguments = x, row_to_pair, out, rows, len(x), *row_strides(unit, x)
    constants = hidden, top_k, together, columns, unit
    return [Launch(expand_rows, grid, WARPS, arguments, constants, (*unaligned, "row_to_pair"), last=True)]


def schedule_combine(
    gpu: Gpu, rows: torch.Tensor, pair_to_row: torch.Tensor, weights: torch.Tensor, out: torch.Tensor
) -> list[Launch]:
    (tokens, hidden), (unit, unaligned) = out.shape, alignment(rows=rows)
    grid = tokens * -(-hidden // COLUMNS), 1, 1
    arguments = rows, pair_to_row, weights, out, len(rows), *row_strides(unit, rows)
    constants = hidden, weights.shape[1], COLUMNS, unit
    return [Launch(combine_rows, grid, WARPS, arguments, constants, (*unaligned, "pair_to_row"), last=True)]


def sort_by_expert(ids: torch.Tensor, experts: int, *order: torch.Tensor) -> None:
    launch.run(schedule_sort, ids.contiguous(), *order)


def expand(x: torch.Tensor, row_to_pair: torch.Tensor, top_k: int, out: torch.Tensor) -> None:
    launch.run(schedule_expand, as_rows(x), row_to_pair.contiguous(), top_k, out)


def combine(rows: torch.Tensor, pair_to_row: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> None:
    launch.run(schedule_combine, as_rows(rows), pair_to_row.contiguous(), weights.contiguous(), out)
