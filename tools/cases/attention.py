"""Paged attention: each kernel and tile, for decode and for prefill."""

from collections.abc import Iterator
from itertools import product

import torch

from nibblemoe.kernels.gpu.attention import schedule
from nibblemoe.kernels.gpu.runtime.launch import Launch
from nibblemoe.kernels.paged import HEAD_SIZES, UNBOUNDED, Paged
from nibblemoe.kernels.tuning.device import Gpu

# Sequences, query tokens of each (None: decode without offsets), and keys of each.
_FEW = [(1, None, 4096), (1, 4096, 4096)]
_ALL = [*_FEW, (512, None, 512), (16, None, 4096), (1, None, 1 << 17), (8, 2, 4096), (8, 12, 4096), (512, 12, 512)]
# Query heads, key heads, block size, and the types of the values and of the indices.
_LAYERS = [(32, 8, 16, torch.bfloat16, torch.int32), (14, 2, 48, torch.float16, torch.int64)]


def launches(gpu: Gpu, everything: bool) -> Iterator[Launch]:
    cases = product(_ALL, _LAYERS, HEAD_SIZES) if everything else product(_FEW, _LAYERS[:1], [128])
    for (sequences, each, keys), (heads, kv_heads, block_size, dtype, index), size in cases:
        with torch.device("meta"):
            query = torch.empty(sequences * (each or 1), heads, size, dtype=dtype)
            cache = torch.empty(1, kv_heads, block_size, size, dtype=dtype)
            tables = torch.empty(sequences, keys // block_size, dtype=index)
            offsets = None if each is None else tables.new_empty(sequences + 1)
        paged = Paged(cache, cache, tables, tables.new_empty(sequences), offsets, 1.0, UNBOUNDED, 0)
        yield from schedule(gpu, query, paged, query)
