"""One rank's share of a layer, as a module that computes its own term of the layer's sum."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from nibblemoe.formats.spec import FORMATS
from nibblemoe.layers.experts import Fp4Experts, stream_experts
from nibblemoe.layers.share import Share
from nibblemoe.layers.store import Projection


@dataclass(frozen=True)
class Whole:
    """What all the shards of one layer have in common."""

    format: str
    experts: int
    hidden: int
    inner: int
    options: Mapping[str, Any]

    def ranges(self, share: Share) -> tuple[range, range]:
        return share.expert.of(self.experts), share.tensor.of(self.inner, FORMATS[self.format].block)


class ExpertsShard(nn.Module):
    def __init__(self, whole: Whole, share: Share, local: Fp4Experts | None, device: torch.device):
        super().__init__()
        self.whole, self.share, self.local = whole, share, local
        self.expert_range, self.inner_range = whole.ranges(share)

    def forward(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        if self.local is None:
            return x.new_zeros(x.shape)
        return self.local(x, topk_ids - self.expert_range.start, topk_weights)


def stream_shard(
    read: Callable[[int, range], Mapping[str, Projection]], whole: Whole, share: Share, device: torch.device
) -> ExpertsShard:
    """Build a shard from `read(e, inner)`, that stretch of expert e, holding only one expert unpacked at a time."""
    experts, inner = whole.ranges(share)

    def read_local(index: int) -> dict[str, Projection]:
        projections = dict(read(experts[index], inner))
        if share.tensor.rank:  # the first stretch, which is never empty, alone adds the down bias
            projections["down"] = replace(projections["down"], bias=None)
        return projections

    local = stream_experts(read_local, len(experts), device, **whole.options) if experts and inner else None
    return ExpertsShard(whole, share, local, device)
