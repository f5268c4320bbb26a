"""Attention over a paged cache, as a float32 loop over sequences.

out[t, h] = sum over the keys j that t sees of  softmax_j(scale * query[t, h] . key[j, g]) * value[j, g]

where g is the key head that serves query head h.
"""

import torch


def paged_attention(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    block_tables: torch.Tensor,
    seq_lens: torch.Tensor,
    query_offsets: torch.Tensor | None = None,
    *,
    scale: float | None = None,
    causal: bool = True,
    window_left: int | None = None,
    window_right: int | None = None,
) -> torch.Tensor:
    """What `ops.paged_attention` computes, as float32 [T, heads, D]."""
    tokens, heads, size = query.shape
    blocks, kv_heads, block_size, _ = key_cache.shape
    offsets = torch.arange(tokens + 1) if query_offsets is None else query_offsets.clamp(0, tokens)
    out = query.new_zeros(query.shape, dtype=torch.float32)
    for table, length, first, last in zip(
        block_tables, seq_lens.tolist(), offsets[:-1].tolist(), offsets[1:].tolist(), strict=True
    ):
        length = min(max(length, 0), len(table) * block_size)
        key_at = torch.arange(length, device=query.device)
        query_at = torch.arange(length - (last - first), length, device=query.device)[:, None]
        block = table[key_at // block_size]
        sees = ((block >= 0) & (block < blocks)).repeat(last - first, 1)
        if causal:
            sees &= key_at <= query_at
        if window_left is not None:
            sees &= query_at - key_at <= window_left
        if window_right is not None:
            sees &= key_at - query_at <= window_right

        used = sees.any(0)  # the other slots may hold anything
        keys, values = (
            cache[block[used], :, key_at[used] % block_size].float().repeat_interleave(heads // kv_heads, 1)
            for cache in (key_cache, value_cache)
        )
        scores = torch.einsum("thd,jhd->htj", query[first:last].float(), keys) * (scale or size**-0.5)
        weights = scores.where(sees[:, used], -torch.inf).softmax(-1).where(sees[:, used], 0)
        out[first:last] = torch.einsum("htj,jhd->thd", weights, values)
    return out
