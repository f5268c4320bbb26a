"""Paged attention on a GPU: from a call to its launches."""

import math

import torch

from nibblemoe.kernels.gpu.attention import split, wgmma
from nibblemoe.kernels.gpu.attention.tiles import Layout
from nibblemoe.kernels.gpu.runtime.launch import Launch, run
from nibblemoe.kernels.paged import Paged
from nibblemoe.kernels.tuning import attention as tuning
from nibblemoe.kernels.tuning.device import Gpu

_INDICES = ("tables", "lengths", "offsets")  # may be slices of larger tensors


def attend(query: torch.Tensor, paged: Paged, out: torch.Tensor) -> None:
    size = query.shape[2]
    if query.stride()[1:] != (size, 1) or query.stride(0) % size or query.data_ptr() % 16:
        query = query.clone(memory_format=torch.contiguous_format)
    paged = paged._replace(
        tables=paged.tables if paged.tables.stride(1) == 1 else paged.tables.contiguous(),
        lengths=paged.lengths.contiguous(),
        offsets=None if paged.offsets is None else paged.offsets.contiguous(),
    )
    target = out if out.is_contiguous() and out.data_ptr() % 16 == 0 else out.new_empty(out.shape)
    run(schedule, query, paged, target)
    if target is not out:
        out.copy_(target)


def schedule(gpu: Gpu, query: torch.Tensor, paged: Paged, out: torch.Tensor) -> list[Launch]:
    tokens, heads, size = query.shape
    blocks, kv_heads, block_size, _ = paged.keys.shape
    sequences, group, capacity = paged.tables.shape[0], heads // kv_heads, paged.capacity
    reach = min(capacity, paged.left + paged.right + 1)
    problem = tuning.Problem(tokens, sequences, paged.offsets is not None, kv_heads, group, size, capacity, reach)
    plan = tuning.choose(problem, gpu)
    per_block, per_head, per_slot, _ = paged.keys.stride()
    layout = Layout(kv_heads, group, size, block_size, per_block, per_head, per_slot, plan.block_m, plan.block_n)
    items = problem.items(plan.block_m)
    inputs = query, paged.keys, paged.values, paged.tables, paged.lengths, paged.offsets
    sizes = tokens, sequences, blocks, query.stride(0) // size, paged.tables.stride(0), capacity
    numbers = *sizes, paged.left, paged.right + 1, paged.scale * math.log2(math.e)
    if plan.wgmma:
        programs = min(items, gpu.num_sms)
        taken = (out.new_zeros if items > 2 * programs else out.new_empty)(1, dtype=torch.int32)
        whole, constants = (*inputs, out, *numbers, items, taken), (layout, plan.stages)
        return [Launch(wgmma.wgmma_attention, (programs, 1, 1), plan.warps, whole, constants, _INDICES, last=True)]

    parts, lse, merging = out, None, []
    if plan.splits > 1:
        parts = out.new_empty((tokens, heads, plan.splits, size), dtype=torch.float32)
        lse = parts.new_empty(parts.shape[:3])
        merging = [_merge(parts, lse, out)]
    grid, arguments = (items, plan.splits, 1), (*inputs, parts, *numbers, lse, plan.filling)
    attention = Launch(split.split_kv_attention, grid, plan.warps, arguments, (layout,), _INDICES, plan.stages)
    return [attention._replace(last=not merging), *merging]


def _merge(parts: torch.Tensor, lse: torch.Tensor, out: torch.Tensor) -> Launch:
    """One warp takes every split of a few columns."""
    tokens, heads, splits, size = parts.shape
    most = next(most for most in (8, 32, tuning.MOST_SPLITS) if splits <= most)
    columns = min(size, 1024 // most)
    constants = size, most, columns
    return Launch(split.merge, (tokens * heads, size // columns, 1), 1, (parts, lse, out, splits), constants, last=True)
