"""A shard, and the collectives that make its output the whole layer's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from nibblemoe.kernels.spec import MAX_TOP_K
from nibblemoe.layers.protocol import Experts
from nibblemoe.layers.shard import ExpertsShard
from nibblemoe.ops.autograd import Gradients, wanting_gradients
from nibblemoe.parallel.dispatch import round_trip, tune_for_arrivals
from nibblemoe.parallel.ranks import Ranks


class ParallelExperts(Experts):
    """What `expert_parallel` and `tensor_parallel` make of a layer. All its ranks call it together.

    Attributes:
        shard: This rank's weights.
    """

    def __init__(self, shard: ExpertsShard, ranks: Mapping[str, Ranks], replicated: bool):
        """`ranks` has a group for each kind of cut. `replicated` says that the "expert" ranks have the same tokens."""
        super().__init__()
        self.shard, self._whole, self._ranks, self._replicated = shard, shard._whole, dict(ranks), replicated
        self._unjoined = [kind for kind in shard._share.kinds if kind not in ranks]
        self._dispatch_among = None if replicated else ranks.get("expert")
        self._sum_among = _fewest([group for kind, group in ranks.items() if kind == "tensor" or replicated])

    @property
    def device(self) -> torch.device:
        return self.shard.device

    def forward(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        """The whole layer's output for this rank's tokens."""
        if self._unjoined:
            raise RuntimeError(
                f"this rank holds only {self.shard.extra_repr()}: "
                f"call nibblemoe.parallel.{self._unjoined[0]}_parallel as well before running it"
            )
        groups, in_order = self._sum_among, self.batch_invariant
        if groups and wanting_gradients((x, topk_weights)):
            x, topk_weights = (_Shared.apply(each, groups, in_order) for each in (x, topk_weights))
        if self._dispatch_among is None:
            out = self.shard(x, topk_ids, topk_weights)
        else:
            out = round_trip(self.shard, self._dispatch_among, x, topk_ids, topk_weights)
        return _Summed.apply(out, groups, in_order) if groups and out.requires_grad else _sum(out, groups, in_order)

    def warmup(self, max_tokens: int, top_k: int | None = None, *, dtype: torch.dtype = torch.bfloat16) -> None:
        """As for `Fp4Experts`, for up to `max_tokens` tokens on each rank. It does not communicate."""
        if self._dispatch_among is None:
            self.shard.warmup(max_tokens, top_k, dtype=dtype)
            return
        for each in range(1, MAX_TOP_K + 1) if top_k is None else [top_k]:
            tune_for_arrivals(self.shard, each)
            self.shard.warmup(self._dispatch_among.cut.size * max_tokens, each, dtype=dtype)

    def extra_repr(self) -> str:
        cuts = [f"{kind} rank {ranks.cut.rank} of {ranks.cut.size}" for kind, ranks in self._ranks.items()]
        return ", ".join(cuts + ["replicated"] * self._replicated)


def _sum(term: torch.Tensor, groups: list[Ranks], in_order: bool) -> torch.Tensor:
    for ranks in groups:
        term = ranks.sum(term, in_order=in_order)
    return term


class _Shared(torch.autograd.Function):
    """An input that all the ranks have. Each finds one term of its gradient."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, groups: list[Ranks], in_order: bool) -> torch.Tensor:
        ctx.groups, ctx.in_order = groups, in_order
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Gradients:
        return _sum(gradient.clone(memory_format=torch.contiguous_format), ctx.groups, ctx.in_order), None, None


class _Summed(torch.autograd.Function):
    """All the ranks go on to the same loss, so each has the whole gradient of the sum already."""

    @staticmethod
    def forward(ctx: Any, term: torch.Tensor, groups: list[Ranks], in_order: bool) -> torch.Tensor:
        return _sum(term.clone(), groups, in_order)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Gradients:
        return gradient, None, None


def _fewest(groups: list[Ranks]) -> list[Ranks]:
    """Groups to sum over in turn. The two dimensions of a mesh that covers the world are one sum over the world."""
    if len(groups) == 2:
        world, (first, second) = Ranks.of(None), groups
        same_backend = all(dist.get_backend(ranks.group) == dist.get_backend() for ranks in groups)
        if same_backend and first.cut.size * second.cut.size == world.cut.size:
            return [world]
    return groups
