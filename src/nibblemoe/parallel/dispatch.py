"""Takes each token, once, to every rank that holds one of its experts, and adds up what comes back.

Three all-to-alls: how many tokens will come, the tokens with their routing, and the results. The sizes of the last two
depend on the routing, so the host waits for the device.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.nn import functional

from nibblemoe.layers.experts import Fp4Experts
from nibblemoe.layers.shard import ExpertsShard
from nibblemoe.layers.share import Cut
from nibblemoe.ops.autograd import Gradients, forbid_backward, wanting_gradients
from nibblemoe.ops.checks import FLOATS
from nibblemoe.parallel.ranks import Ranks


@torch._disable_dynamo  # as torch.compiler.disable, which would import the compiler along with this module
def round_trip(
    shard: ExpertsShard, ranks: Ranks, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """The sum of all the ranks' shards on this rank's tokens, added in float32 in order of rank."""
    shard._check_call(x, ids, weights)
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "sending tokens to their experts waits for the device, and cannot be captured in a CUDA graph; "
            "use expert_parallel(..., replicated=True)"
        )
    ids, inputs = ids.clamp(-1, shard.num_experts).int(), wanting_gradients((x, weights))
    needs = _needs(ids, shard.num_experts, ranks.cut.size)
    sent, received, all_want = _agree_on_sizes(ranks, needs.sum(1), ids.shape[1], x.dtype, bool(inputs))
    trip = _Trip(ranks, needs.nonzero()[:, 1], needs.sum(0), sent, received)
    tune_for_arrivals(shard, ids.shape[1])
    if all_want:
        return _Return.apply(shard(*_Leave.apply(x, ids, weights, trip)), trip)
    with torch.no_grad():
        out = trip.back(shard(*trip.out_with_routing(x, ids, weights)))
    if inputs:
        forbid_backward("a call of ParallelExperts in which only some ranks want gradients", inputs, [out])
    return out


@dataclass(frozen=True)
class _Trip:
    """The way of one call's tokens. Each direction is the other's transpose, and so carries its gradients."""

    ranks: Ranks
    row_to_token: torch.Tensor  # rows leave, and come back, in order of rank
    visits: torch.Tensor  # [T]: to how many ranks each token goes
    sent: list[int]
    received: list[int]

    def out(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.ranks.exchange(tokens.index_select(0, self.row_to_token), self.sent, self.received)

    def out_with_routing(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
        layout = x.shape[1], ids.shape[1], x.dtype
        packed = x.new_empty((len(x), token_bytes(*layout)), dtype=torch.uint8)
        for field, values in zip(_fields(packed, *layout), (x, ids, weights), strict=True):
            field.copy_(values)
        return _fields(self.out(packed.view(torch.int64)).view(torch.uint8), *layout)  # eight bytes at a time

    def back(self, rows: torch.Tensor) -> torch.Tensor:
        """For each token, the sum of its rows."""
        if not len(rows := self.ranks.exchange(rows, self.received, self.sent)):
            return rows.new_zeros((len(self.visits), rows.shape[1]))
        starts = self.visits.cumsum(0) - self.visits
        return functional.embedding_bag(self.row_to_token.argsort(stable=True), rows, starts, mode="sum")


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, trip: _Trip) -> Any:
        ctx.trip = trip
        return trip.out_with_routing(x, ids, weights)

    @staticmethod
    def backward(ctx: Any, of_x: torch.Tensor, _: torch.Tensor, of_weights: torch.Tensor) -> Gradients:
        return ctx.trip.back(of_x.contiguous()), None, ctx.trip.back(of_weights.contiguous()), None


class _Return(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, trip: _Trip) -> torch.Tensor:
        ctx.trip = trip
        return trip.back(rows)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Gradients:
        return ctx.trip.out(gradient), None


def share_of_tokens(experts: int, held: int, top_k: int) -> float:
    """The chance that a token needs a rank that holds `held` of the experts, if it picks `top_k` of them at random."""
    missed = 1.0
    for taken in range(min(top_k, experts)):
        missed *= max(0, experts - held - taken) / (experts - taken)
    return 1 - missed


def tune_for_arrivals(shard: ExpertsShard, top_k: int) -> None:
    """Every token that arrives names an expert of this shard, as if there were fewer others. Tiles depend on that."""
    routed, held = shard._whole.routed_experts, len(shard.expert_range)
    if isinstance(shard.local, Fp4Experts) and held < shard.num_experts:
        total = max(held, round(routed * share_of_tokens(routed, held, top_k)))
        if shard.local.total_experts != total:
            shard.local.total_experts = total


def token_bytes(hidden: int, top_k: int, dtype: torch.dtype) -> int:
    """A token on its way out: x, int32 ids and float32 weights, padded so that the kernels can read x in place."""
    return -(-(hidden * dtype.itemsize + 8 * top_k) // 16) * 16


def _needs(ids: torch.Tensor, experts: int, size: int) -> torch.Tensor:
    """Bool [ranks, T]: the token names an expert of that rank."""
    starts, stops = _expert_ranges(experts, size, ids.device)
    return ((starts <= ids) & (ids < stops)).any(-1)


@cache
def _expert_ranges(experts: int, size: int, device: torch.device) -> tuple[torch.Tensor, ...]:
    """Where each rank's experts start, and where they stop, as [ranks, 1, 1]."""
    ranges = [Cut(rank, size).of(experts) for rank in range(size)]
    edges = torch.tensor([(held.start, held.stop) for held in ranges], dtype=torch.int32, device=device)
    return edges[:, :, None, None].unbind(1)


def _agree_on_sizes(
    ranks: Ranks, counts: torch.Tensor, top_k: int, dtype: torch.dtype, wants_gradients: bool
) -> tuple[list[int], list[int], bool]:
    """How many rows go to each rank and come from each, and whether all ranks want gradients.

    All ranks raise if two would lay out a row differently.
    """
    sent, ones = counts.tolist(), [1] * len(counts)
    headers = counts.new_tensor([(count, top_k, FLOATS.index(dtype), wants_gradients) for count in sent])
    received, top_ks, dtypes, wants = ranks.exchange(headers, ones, ones).T.tolist()
    calls = list(zip(top_ks, dtypes, strict=True))
    if odd := next((rank for rank, call in enumerate(calls) if call != calls[0]), None):
        has = [f"rank {ranks.members[rank]} has top-{top_ks[rank]} and {FLOATS[dtypes[rank]]}" for rank in (0, odd)]
        raise ValueError(f"all ranks, even one with no tokens, need the same top-k and dtype: {', and '.join(has)}")
    return sent, received, all(wants)


def _fields(tokens: torch.Tensor, hidden: int, top_k: int, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """Views of x, ids and weights in rows of bytes."""
    x, ids, weights, _ = tokens.tensor_split([hidden * dtype.itemsize + 4 * top_k * n for n in range(3)], 1)
    return x.view(dtype), ids.view(torch.int32), weights.view(torch.float32)
