"""`ix_moe_bridge`: a mixture of 16-bit experts, whole and in steps."""

import torch
from torch.nn import functional

from nibblemoe.compat.corex_moe_topk_softmax import moe_topk_softmax as topk_softmax
from nibblemoe.compat.errors import check_equal, naming
from nibblemoe.compat.ix_full_bridge import silu_and_mul
from nibblemoe.ops import dense, permute
from nibblemoe.ops.checks import INDICES, check_shape, check_tensors

__all__ = [
    "fused_moe_forward",
    "group_gemm",
    "moe_combine_result",
    "moe_expand_input",
    "moe_gen_idx",
    "silu_and_mul",
    "topk_softmax",
]


@naming(topk_ids="expert_id", num_experts="expert_num")
def moe_gen_idx(expert_id: torch.Tensor, expert_num: int) -> list[torch.Tensor]:
    """A stable sort by expert: each slot's row, each row's slot, the experts' sizes, and their running sum as int64."""
    slot_to_row, row_to_slot, sizes, offsets = permute.sort_by_expert(expert_id, expert_num)
    return [slot_to_row.flatten(), row_to_slot, sizes, offsets[1:].long()]


@naming(x="input", row_to_pair="combine_idx", top_k="topk")
def moe_expand_input(
    input: torch.Tensor, gather_index: torch.Tensor, combine_idx: torch.Tensor, topk: int
) -> torch.Tensor:
    """Tokens [T, H] to sorted rows [T * topk, H], given the first two results of `moe_gen_idx`. The second suffices."""
    return permute.expand(input, combine_idx, topk)


@naming(rows="inputs", weight="weights", offsets="token_count")
def group_gemm(inputs: torch.Tensor, weights: torch.Tensor, token_count: torch.Tensor, output_n: int) -> torch.Tensor:
    """Sorted rows [M, K] by their experts' matrices [E, N, K], given the experts' sizes [E]."""
    check_tensors(weights=weights, token_count=token_count)
    check_shape("weights", weights, "E", "N", "K")
    check_equal("output_n", output_n, weights.shape[1], "the rows of an expert's matrix")
    check_shape("token_count", token_count, weights.shape[0], dtypes=INDICES)
    return dense.grouped_matmul(inputs, weights, functional.pad(token_count.cumsum(0), (1, 0)))


@naming(rows="input", topk_weights="weight", pair_to_row="weight")
def moe_combine_result(input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Rows [T * topk, H] in the order of the slots, not sorted, to their sums [T, H] under `weight` [T, topk]."""
    check_tensors(input=input, weight=weight)
    check_shape("weight", weight, "T", "topk")
    check_shape("input", input, weight.numel(), "H")
    slots = torch.arange(weight.numel(), dtype=torch.int32, device=weight.device).view(weight.shape)
    return permute.combine(input, slots, weight)


@naming(x="hidden_states", gate_up="w13", down="w2", top_k="topk")
def fused_moe_forward(
    hidden_states: torch.Tensor,
    router_logits: torch.Tensor,
    w13: torch.Tensor,
    w2: torch.Tensor,
    topk: int,
    num_experts: int,
    renormalize: bool = True,
) -> torch.Tensor:
    """[T, H] and logits [T, E] to [T, H], through `w13` [E, 2 I, H], gate rows first, and `w2` [E, H, I]."""
    check_tensors(w13=w13)
    check_shape("w13", w13, "E", "2 I", "H")
    check_equal("num_experts", num_experts, w13.shape[0], "the length of w13")
    return dense.fused_moe(hidden_states, router_logits, w13, w2, topk, renormalize=renormalize)
