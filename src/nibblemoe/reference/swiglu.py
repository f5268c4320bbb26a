"""The gated activation on its own."""

import torch
from torch.nn import functional


def silu_and_mul(x: torch.Tensor, *, limit: float | None = None) -> torch.Tensor:
    """What `ops.silu_and_mul` computes."""
    gate, up = x.float().chunk(2, dim=-1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return (functional.silu(gate) * up).to(x.dtype)
