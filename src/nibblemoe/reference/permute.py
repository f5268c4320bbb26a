"""From tokens to rows in the experts' order, and back. Pair t * k + j is token t's j-th choice."""

from typing import NamedTuple

import torch
from torch.nn import functional


class ExpertOrder(NamedTuple):
    """All int32. A pair whose id is outside [0, E) has no row."""

    pair_to_row: torch.Tensor  # shaped like the ids; -1 for a pair with no row
    row_to_pair: torch.Tensor  # [pairs]; -1 from offsets[E] on
    counts: torch.Tensor  # [E]
    offsets: torch.Tensor  # [E + 1]: expert e has the rows from offsets[e] up to offsets[e + 1]


def sort_by_expert(topk_ids: torch.Tensor, num_experts: int) -> ExpertOrder:
    """What `ops.sort_by_expert` computes."""
    ids = topk_ids.flatten()
    valid = (ids >= 0) & (ids < num_experts)
    experts, pairs = ids.where(valid, num_experts).sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(num_experts + 1, device=ids.device), out_int32=True)
    pair_to_row = pairs.argsort().where(valid, -1).int().view(topk_ids.shape)
    return ExpertOrder(pair_to_row, pairs.where(valid[pairs], -1).int(), offsets.diff(), offsets)


def expand(x: torch.Tensor, row_to_pair: torch.Tensor, top_k: int) -> torch.Tensor:
    """What `ops.expand` computes."""
    return _rows_or_zeros(x, row_to_pair // top_k)


def combine(rows: torch.Tensor, pair_to_row: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
    """What `ops.combine` computes."""
    weights = topk_weights.float().where((pair_to_row >= 0) & (pair_to_row < rows.shape[0]), 0)
    return (_rows_or_zeros(rows, pair_to_row).float() * weights[:, :, None]).sum(1).to(rows.dtype)


def _rows_or_zeros(rows: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    count = rows.shape[0]
    return functional.pad(rows, (0, 0, 0, 1))[index.where((index >= 0) & (index < count), count)]
