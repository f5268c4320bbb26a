"""vLLM's library of MoE kernels, and the routing in the form that its kernels take."""

import functools
from typing import Any, NamedTuple

import torch

from benchmarks.peers import VLLM_LIBRARY, require


@functools.cache
def vllm_ops() -> Any:
    torch.ops.load_library(require(VLLM_LIBRARY))
    return torch.ops._moe_C


class Routing(NamedTuple):
    ids: torch.Tensor  # int32 [T, k], among all ranks' experts
    experts: int  # of all ranks
    expert_map: torch.Tensor | None  # int32 [experts], to a local id or -1


def global_routing(ids: torch.Tensor, local_experts: int, ranks: int) -> Routing:
    """What the first of `ranks` ranks sees under expert parallelism, where `ids` has -1 for the others' experts."""
    if ranks == 1:
        return Routing(ids, local_experts, None)
    experts = ranks * local_experts
    pairs = torch.arange(ids.numel(), dtype=torch.int32, device=ids.device).view_as(ids)
    every = torch.arange(experts, dtype=torch.int32, device=ids.device)
    remote = local_experts + pairs % (experts - local_experts)
    return Routing(ids.where(ids >= 0, remote), experts, every.where(every < local_experts, -1))


def sort_pairs(routing: Routing, block: int, local_rows: torch.Tensor | None = None) -> tuple[torch.Tensor, ...]:
    """Pairs by expert in whole blocks, each block's expert, and the padded count.

    `local_rows` [pairs, 1] receives each pair's own index, or -1 where its expert is remote.
    """
    ids = routing.ids
    size = min(ids.numel() + routing.experts * (block - 1), ids.numel() * block)
    blocks = ids.new_empty(size), ids.new_empty(-(-size // block)), ids.new_empty(1)
    vllm_ops().moe_align_block_size(ids, routing.experts, block, *blocks, routing.expert_map, local_rows)
    return blocks
