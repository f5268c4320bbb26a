"""The inverse rotation that DeepSeek-V4 applies to the output of attention."""

import torch

from nibblemoe.compat.errors import naming
from nibblemoe.ops.checks import check_shape, check_tensors
from nibblemoe.ops.rotary import rope

__all__ = ["inverse_rope_bf16"]


@naming(q="o", cos_sin="cos_sin_cache")
def inverse_rope_bf16(
    o: torch.Tensor, positions: torch.Tensor, cos_sin_cache: torch.Tensor, nope_dim: int = 448, rope_dim: int = 64
) -> torch.Tensor:
    """A copy of `o` [T, heads, D] in which the last `rope_dim` of every head are turned back, in adjacent pairs."""
    check_tensors(o=o, cos_sin_cache=cos_sin_cache)
    check_shape("o", o, "T", "heads", nope_dim + rope_dim)
    check_shape("cos_sin_cache", cos_sin_cache, "positions", rope_dim)
    return rope(o, None, positions, cos_sin_cache, interleaved=True, at_end=True, inverse=True)[0]
