"""The ops `sort_by_expert`, `expand` and `combine`: from tokens to rows in the experts' order, and back."""

import torch

from nibblemoe.ops.checks import FLOATS, INDICES, check_devices, check_dtype, check_shape, check_tensors
from nibblemoe.ops.library import define_kernel
from nibblemoe.reference import permute as reference
from nibblemoe.reference.permute import ExpertOrder


def sort_by_expert(topk_ids: torch.Tensor, num_experts: int) -> ExpertOrder:
    """A stable sort of the (token, expert) pairs by expert: (pair_to_row, row_to_pair, counts, offsets), all int32.

    The ids can have any shape, and pairs are numbered as in `topk_ids.flatten()`. One outside [0, E) gets row -1.
    """
    check_tensors(topk_ids=topk_ids)
    return ExpertOrder(*_sort_op(topk_ids, num_experts))


def expand(x: torch.Tensor, row_to_pair: torch.Tensor, top_k: int) -> torch.Tensor:
    """rows[r] = x[row_to_pair[r] // top_k]: [T, H] and [M] to [M, H]. A pair outside [0, T k) gives zeros."""
    check_tensors(x=x, row_to_pair=row_to_pair)
    return _expand_op(x, row_to_pair, top_k)


def combine(rows: torch.Tensor, pair_to_row: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
    """out[t] = sum over j of topk_weights[t, j] * rows[pair_to_row[t, j]], in float32: [M, H] and [T, k] to [T, H].

    A row outside [0, M) adds nothing, whatever its weight.
    """
    check_tensors(rows=rows, pair_to_row=pair_to_row, topk_weights=topk_weights)
    return _combine_op(rows, pair_to_row, topk_weights)


def _allocate_order(ids: torch.Tensor, experts: int) -> tuple[torch.Tensor, ...]:
    check_dtype("topk_ids", ids, INDICES)
    if experts < 1:
        raise ValueError(f"num_experts must be at least 1, got {experts}")
    return tuple(ids.new_empty(shape, dtype=torch.int32) for shape in (ids.shape, ids.numel(), experts, experts + 1))


def _allocate_expanded(x: torch.Tensor, row_to_pair: torch.Tensor, top_k: int) -> torch.Tensor:
    check_shape("x", x, "T", "H", dtypes=FLOATS)
    check_shape("row_to_pair", row_to_pair, "M", dtypes=INDICES)
    check_devices(x=x, row_to_pair=row_to_pair)
    if top_k < 1:
        raise ValueError(f"top_k must be at least 1, got {top_k}")
    return x.new_empty((row_to_pair.shape[0], x.shape[1]))


def _allocate_combined(rows: torch.Tensor, pair_to_row: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    check_shape("rows", rows, "M", "H", dtypes=FLOATS)
    check_shape("pair_to_row", pair_to_row, "T", "k", dtypes=INDICES)
    check_shape("topk_weights", weights, *pair_to_row.shape, dtypes=FLOATS)
    check_devices(rows=rows, pair_to_row=pair_to_row, topk_weights=weights)
    return rows.new_empty((pair_to_row.shape[0], rows.shape[1]))


_SORT = "sort_by_expert(Tensor topk_ids, int num_experts) -> (Tensor, Tensor, Tensor, Tensor)"
_EXPAND = "expand(Tensor x, Tensor row_to_pair, int top_k) -> Tensor"
_COMBINE = "combine(Tensor rows, Tensor pair_to_row, Tensor topk_weights) -> Tensor"
_sort_op = define_kernel(_SORT, _allocate_order, "moe.permute.sort_by_expert", reference.sort_by_expert)
_expand_op = define_kernel(_EXPAND, _allocate_expanded, "moe.permute.expand", reference.expand)
_combine_op = define_kernel(_COMBINE, _allocate_combined, "moe.permute.combine", reference.combine)
