"""The softmax router, with its weights before its ids."""

import torch

from nibblemoe.compat.errors import naming
from nibblemoe.ops.routing import route

__all__ = ["moe_topk_softmax"]


@naming(logits="gating", top_k="topk")
def moe_topk_softmax(gating: torch.Tensor, topk: int, renormalize: bool = True) -> tuple[torch.Tensor, torch.Tensor]:
    """Logits [T, E] to float32 weights and int32 ids [T, topk]."""
    ids, weights = route(gating, topk, renormalize=renormalize)
    return weights, ids
