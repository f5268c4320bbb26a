"""Paged attention on the CPU: gather the keys that a sequence's queries see, then PyTorch's attention in float32."""

from itertools import pairwise

import torch
from torch.nn import functional

from nibblemoe.kernels.paged import Paged

_TOKENS = 256  # at a time, which bounds the mask and skips the keys that none of them sees


def attend(query: torch.Tensor, paged: Paged, out: torch.Tensor) -> None:
    blocks, kv_heads, block_size, _ = paged.keys.shape
    group, tokens = query.shape[1] // kv_heads, len(query)
    offsets = torch.arange(tokens + 1) if paged.offsets is None else paged.offsets.clamp(0, tokens)
    lengths = paged.lengths.clamp(0, paged.capacity).tolist()
    result = query.new_zeros(query.shape)  # `out` may be the query
    for table, length, (first, last) in zip(paged.tables, lengths, pairwise(offsets.tolist()), strict=True):
        if first >= last:
            continue
        shift = length - last  # from a token to its position
        key_at = torch.arange(max(first + shift - paged.left, 0), length)
        block = table[key_at // block_size]
        exists = (block >= 0) & (block < blocks)
        key_at, block = key_at[exists], block[exists]
        keys, values = (cache[block, :, key_at % block_size].float().transpose(0, 1) for cache in paged[:2])
        for start in range(first, last, _TOKENS):
            stop = min(start + _TOKENS, last)
            bounds = torch.tensor([start + shift - paged.left, stop + shift + paged.right])
            seen = slice(*torch.searchsorted(key_at, bounds).tolist())
            ahead = key_at[seen] - torch.arange(start + shift, stop + shift)[:, None]
            sees = ((ahead >= -paged.left) & (ahead <= paged.right)).repeat_interleave(group, 0)
            rows = query[start:stop].float().unflatten(1, (kv_heads, group)).transpose(0, 1).flatten(1, 2)
            rows = functional.scaled_dot_product_attention(
                rows[None], keys[None, :, seen], values[None, :, seen], sees, scale=paged.scale
            )[0]
            result[start:stop] = rows.unflatten(1, (stop - start, group)).transpose(0, 1).flatten(1, 2)
    out.copy_(result)
