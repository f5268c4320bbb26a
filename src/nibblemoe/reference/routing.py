"""The router: each token's experts and their weights, from its logits."""

from typing import NamedTuple

import torch
from torch.nn import functional

SCORINGS = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda logits: functional.softplus(logits).sqrt(),
}


class Routing(NamedTuple):
    """In the order that the expert layers take them."""

    topk_ids: torch.Tensor  # int32 [T, k]
    topk_weights: torch.Tensor  # float32 [T, k]


def route(
    logits: torch.Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: torch.Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    ids: torch.Tensor | None = None,
) -> Routing:
    """What `ops.route` computes."""
    scores = SCORINGS[scoring](logits.float())
    if ids is not None:
        ids = ids.where((ids >= 0) & (ids < logits.shape[1]), -1).long()
    elif top_groups < groups:
        ids = _best_in_groups(scores if bias is None else scores + bias.float(), top_k, groups, top_groups)
    else:
        ids = _best(logits.float() if bias is None else scores + bias.float(), top_k)
    weights = scores.gather(1, ids.clamp(min=0)).where(ids >= 0, 0)
    if renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return Routing(ids.int().contiguous(), (weights * scale).contiguous())


def _best(keys: torch.Tensor, count: int) -> torch.Tensor:
    """NaN ranks above every number, and of equal keys the first wins."""
    keys = keys.where(~keys.isnan(), torch.nan)  # a GPU's sort orders NaNs by their bits
    return keys.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def _best_in_groups(keys: torch.Tensor, top_k: int, groups: int, top_groups: int) -> torch.Tensor:
    size = keys.shape[1] // groups
    merits = keys.unflatten(1, (groups, size)).topk(2).values.sum(2)
    kept = _best(merits, top_groups).sort().values
    candidates = (kept[:, :, None] * size + torch.arange(size, device=keys.device)).flatten(1)
    return candidates.gather(1, _best(keys.gather(1, candidates), top_k))
