"""A shard, and the collectives that make its output the whole layer's."""

from __future__ import annotations

from collections.abc import Mapping

import torch
import torch.distributed as dist

from nibblemoe.kernels.spec import MAX_TOP_K
from nibblemoe.layers.protocol import Experts
from nibblemoe.layers.shard import ExpertsShard
from nibblemoe.ops.autograd import forbid_backward, wanting_gradients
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
        with torch.no_grad():
            if self._dispatch_among is None:
                out = self.shard(x, topk_ids, topk_weights)
            else:
                out = round_trip(self.shard, self._dispatch_among, x, topk_ids, topk_weights)
            for ranks in self._sum_among:
                out = ranks.sum(out, in_order=self.batch_invariant)
        if inputs := wanting_gradients((x, topk_weights)):
            forbid_backward("ParallelExperts", inputs, [out])
        return out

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


def _fewest(groups: list[Ranks]) -> list[Ranks]:
    """Groups to sum over in turn. The two dimensions of a mesh that covers the world are one sum over the world."""
    if len(groups) == 2:
        world, (first, second) = Ranks.of(None), groups
        same_backend = all(dist.get_backend(ranks.group) == dist.get_backend() for ranks in groups)
        if same_backend and first.cut.size * second.cut.size == world.cut.size:
            return [world]
    return groups
