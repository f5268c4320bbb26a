"""Experts whose weights are not quantised, as float32 loops."""

from itertools import pairwise
from typing import Any

import torch

from nibblemoe.formats.activation import Activation
from nibblemoe.reference.routing import route


def grouped_matmul(rows: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """What `ops.grouped_matmul` computes."""
    out = rows.new_zeros(rows.shape[0], weight.shape[1])
    bounds = offsets.clamp(0, rows.shape[0]).cummax(0).values
    for expert, (start, end) in enumerate(pairwise(bounds.tolist())):
        if start < end:
            out[start:end] = rows[start:end].float() @ weight[expert].float().T
    return out


def dense_experts(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    activation: str = "silu",
    *,
    limit: float | None = None,
) -> torch.Tensor:
    """What `ops.dense_experts` computes."""
    function = Activation.checked(activation, limit, None, gated=True)
    out = x.new_zeros(x.shape, dtype=torch.float32)
    for expert in topk_ids.unique().tolist():
        if 0 <= expert < len(down):
            token, slot = (topk_ids == expert).nonzero(as_tuple=True)
            gate, up = (x[token].float() @ gate_up[expert].float().T).chunk(2, dim=1)
            rows = function.apply(gate, up) @ down[expert].float().T
            out.index_add_(0, token, rows * topk_weights[token, slot, None].float())
    return out.to(x.dtype)


def fused_moe(
    x: torch.Tensor,
    router_logits: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    top_k: int,
    activation: str = "silu",
    *,
    limit: float | None = None,
    **routing: Any,
) -> torch.Tensor:
    """What `ops.fused_moe` computes."""
    return dense_experts(x, *route(router_logits, top_k, **routing), gate_up, down, activation, limit=limit)
