"""Batches for paged attention."""

from itertools import accumulate
from typing import NamedTuple

import torch


class Call(NamedTuple):
    query: torch.Tensor
    key_cache: torch.Tensor
    value_cache: torch.Tensor
    block_tables: torch.Tensor
    seq_lens: torch.Tensor
    query_offsets: torch.Tensor | None


def paged_batch(
    lengths, counts=None, *, heads=8, kv_heads=2, size=128, block_size=16, dtype=torch.bfloat16, index=torch.int32,
    device="cpu", seed=0,
):  # fmt: skip
    """Sequences with `counts` queries each, in shuffled blocks. Unused slots hold NaN, and spare ids point to them."""
    generator = torch.Generator().manual_seed(seed)
    needed = [-(-length // block_size) for length in lengths]
    order = torch.randperm(sum(needed) + 1, generator=generator)
    tables = order[-1].repeat(len(lengths), max(needed, default=0) + 2)
    caches = torch.full((2, len(order), kv_heads, block_size, size), torch.nan)
    for table, length, blocks in zip(tables, lengths, order[:-1].split(needed) if needed else (), strict=True):
        table[: len(blocks)] = blocks
        key = torch.arange(length)
        for cache in caches:
            cache[table[key // block_size], :, key % block_size] = torch.randn(
                length, kv_heads, size, generator=generator
            )
    query = 2 * torch.randn(len(lengths) if counts is None else sum(counts), heads, size, generator=generator)
    offsets = None if counts is None else torch.tensor([0, *accumulate(counts)]).to(device, index)
    indices = tables.to(device, index), torch.tensor(lengths).to(device, index), offsets
    return Call(query.to(device, dtype), *(cache.to(device, dtype) for cache in caches), *indices)
