"""`ixformer.functions`: the activation, the norms and RoPE, all of which write into their arguments."""

import torch

from nibblemoe.compat.errors import naming
from nibblemoe.ops import norm, rotary, swiglu
from nibblemoe.ops.checks import check_tensors

__all__ = ["fused_add_rms_norm", "rms_norm", "silu_and_mul", "vllm_rotary_embedding_neox"]


def silu_and_mul(x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """silu(first half) * second half."""
    return swiglu.silu_and_mul(x, out=out)


def rms_norm(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor | None = None, eps: float = 1e-6) -> torch.Tensor:
    return norm.rms_norm(x, weight, eps, out=out)


def fused_add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6
) -> tuple[torch.Tensor, torch.Tensor]:
    """`residual` becomes the sum, and x its norm."""
    return norm.fused_add_rms_norm(x, residual, weight, eps, inplace=True)


@naming(cos_sin="cos_sin_cache")
def vllm_rotary_embedding_neox(
    positions: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor | None,
    head_size: int,
    cos_sin_cache: torch.Tensor,
    is_neox: bool = True,
) -> None:
    """Rotate the start of every head of q and k, each [..., heads * head_size] or [..., heads, head_size], in place."""
    check_tensors(positions=positions)

    def heads(name: str, value: torch.Tensor) -> torch.Tensor:
        check_tensors(**{name: value})
        if value.ndim == positions.ndim + 2 and value.shape[-1] == head_size:
            return value
        if value.ndim != positions.ndim + 1 or head_size < 1 or value.shape[-1] % head_size:
            wanted = ", ".join([*map(str, positions.shape), f"heads * {head_size}"])
            raise ValueError(f"{name} must be [{wanted}], got {tuple(value.shape)}")
        return value.unflatten(-1, (value.shape[-1] // head_size, head_size))

    queries, keys = heads("q", q), None if k is None else heads("k", k)
    rotary.rope(queries, keys, positions, cos_sin_cache, interleaved=not is_neox, inplace=True)
