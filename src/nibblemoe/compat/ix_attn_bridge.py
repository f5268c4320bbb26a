"""`ix_attn_bridge`: paged attention over caches [blocks, key heads, block size, D], and two of its neighbours."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

from nibblemoe.compat import ix_full_bridge
from nibblemoe.compat.errors import check_equal, naming
from nibblemoe.ops import norm
from nibblemoe.ops.attention import paged_attention
from nibblemoe.ops.checks import check_shape, check_tensors

__all__ = ["decode_attention", "linear", "prefill_attention", "residual_rms_norm"]

_ACTIVATIONS: dict[int, Callable[[torch.Tensor], torch.Tensor]] = {
    0: lambda values: values,
    1: functional.silu,
    2: functional.gelu,
    3: partial(functional.gelu, approximate="tanh"),
}


@naming(out="output", query_offsets="cu_seq_q", seq_lens="cu_seq_k")
def prefill_attention(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    output: torch.Tensor,
    block_tables: torch.Tensor,
    cu_seq_q: torch.Tensor,
    cu_seq_k: torch.Tensor,
    max_query_len: int,
    max_seq_len: int,
    scale: float,
    is_causal: bool = True,
    window_left: int = -1,
    window_right: int = -1,
) -> torch.Tensor:
    """Fill and return `output` [T, heads, D]. Lengths are running sums [B + 1], and a negative side has no limit."""
    check_tensors(output=output, block_tables=block_tables, cu_seq_q=cu_seq_q, cu_seq_k=cu_seq_k)
    check_shape("block_tables", block_tables, "B", "width")
    check_shape("cu_seq_k", cu_seq_k, block_tables.shape[0] + 1)
    left, right = (None if side < 0 else side for side in (window_left, window_right))
    return paged_attention(
        query, key_cache, value_cache, block_tables, cu_seq_k.diff(), cu_seq_q,
        scale=scale, causal=is_causal, window_left=left, window_right=right, out=output,
    )  # fmt: skip


@naming(out="output")
def decode_attention(
    output: torch.Tensor,
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    num_kv_heads: int,
    scale: float,
    block_tables: torch.Tensor,
    seq_lens: torch.Tensor,
    block_size: int,
    max_context_len: int,
) -> torch.Tensor:
    """Fill and return `output` [B, heads, D], from one query a sequence."""
    check_tensors(output=output, key_cache=key_cache)
    check_shape("key_cache", key_cache, "blocks", "key heads", "block size", "D")
    check_equal("num_kv_heads", num_kv_heads, key_cache.shape[1], "as in key_cache")
    check_equal("block_size", block_size, key_cache.shape[2], "as in key_cache")
    return paged_attention(query, key_cache, value_cache, block_tables, seq_lens, scale=scale, out=output)


def linear(input: torch.Tensor, weight: torch.Tensor, act_type: int = 0) -> torch.Tensor:
    """[..., K] by [N, K], then nothing (0), SiLU (1), GELU (2) or its tanh form (3)."""
    if act_type not in _ACTIVATIONS:
        raise ValueError(f"act_type must be 0, 1, 2 or 3, got {act_type!r}")
    return _ACTIVATIONS[act_type](ix_full_bridge.linear(input, weight))


@naming(x="input")
def residual_rms_norm(
    input: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6
) -> tuple[torch.Tensor, torch.Tensor]:
    """The norm of the sum, and the sum, as new tensors."""
    return norm.fused_add_rms_norm(input, residual, weight, eps)
