"""The ops `grouped_matmul` and `dense_experts`, for experts whose weights are not quantised."""

from typing import Any

import torch

from nibblemoe.formats.activation import Activation
from nibblemoe.ops.checks import FLOATS, INDICES, check_activations, check_devices, check_shape, check_tensors
from nibblemoe.ops.library import define_kernel
from nibblemoe.ops.routing import route
from nibblemoe.reference import dense as reference


def grouped_matmul(rows: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """out[r] = weight[e] @ rows[r] for offsets[e] <= r < offsets[e + 1]: [M, K], [E, N, K] and [E + 1] to [M, N].

    A row of no expert gives zeros. Offsets are clamped to [0, M], and one below an earlier one counts as that one.
    """
    check_tensors(rows=rows, weight=weight, offsets=offsets)
    return _matmul_op(rows, weight, offsets)


def dense_experts(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    activation: str = "silu",
    *,
    limit: float | None = None,
) -> torch.Tensor:
    """What `Fp4Experts` computes, on weights in x's dtype: gate_up [E, 2 I, H], gate rows first, and down [E, H, I]."""
    check_tensors(x=x, topk_ids=topk_ids, topk_weights=topk_weights, gate_up=gate_up, down=down)
    return _experts_op(x, topk_ids, topk_weights, gate_up, down, activation, limit)


def fused_moe(
    x: torch.Tensor,
    router_logits: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    top_k: int,
    activation: str = "silu",
    *,
    limit: float | None = None,
    **routing: Any,
) -> torch.Tensor:
    """`dense_experts` on `route(router_logits, top_k, **routing)`: x [T, H] and logits [T, E] to [T, H]."""
    check_tensors(x=x, router_logits=router_logits, gate_up=gate_up, down=down)
    _check_layer(x, gate_up, down)
    check_shape("router_logits", router_logits, x.shape[0], down.shape[0], dtypes=FLOATS)
    check_devices(x=x, router_logits=router_logits)
    return dense_experts(x, *route(router_logits, top_k, **routing), gate_up, down, activation, limit=limit)


def _check_stack(name: str, stack: torch.Tensor, dtype: torch.dtype, *sizes: int | str) -> None:
    check_shape(name, stack, *sizes, dtypes=(dtype,))
    if 0 in stack.shape:
        raise ValueError(f"{name} must not be empty, got {tuple(stack.shape)}")


def _allocate_product(rows: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    check_shape("rows", rows, "M", "K")
    check_activations("rows", rows.dtype, rows.is_cuda)
    _check_stack("weight", weight, rows.dtype, "E", "N", rows.shape[1])
    check_shape("offsets", offsets, weight.shape[0] + 1, dtypes=INDICES)
    check_devices(rows=rows, weight=weight, offsets=offsets)
    return rows.new_empty((rows.shape[0], weight.shape[1]))


def _check_layer(x: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor) -> None:
    check_shape("x", x, "T", "H")
    check_activations("x", x.dtype, x.is_cuda)
    _check_stack("down", down, x.dtype, "E", x.shape[1], "I")
    _check_stack("gate_up", gate_up, x.dtype, down.shape[0], 2 * down.shape[2], x.shape[1])
    check_devices(x=x, gate_up=gate_up, down=down)


def _allocate_output(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor,
    activation: str, limit: float | None,
) -> torch.Tensor:  # fmt: skip
    _check_layer(x, gate_up, down)
    check_shape("topk_ids", ids, x.shape[0], "k", dtypes=INDICES)
    check_shape("topk_weights", weights, *ids.shape, dtypes=FLOATS)
    check_devices(x=x, topk_ids=ids, topk_weights=weights)
    Activation.checked(activation, limit, None, gated=True)
    return x.new_empty(x.shape)


def _experts(*arguments: Any) -> torch.Tensor:
    return reference.dense_experts(*arguments[:-1], limit=arguments[-1])


_MATMUL = "grouped_matmul(Tensor rows, Tensor weight, Tensor offsets) -> Tensor"
_EXPERTS = (
    "dense_experts(Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor gate_up, Tensor down, str activation, "
    "float? limit) -> Tensor"
)
_matmul_op = define_kernel(_MATMUL, _allocate_product, "moe.unquantized.grouped_matmul", reference.grouped_matmul)
_experts_op = define_kernel(_EXPERTS, _allocate_output, "moe.unquantized.dense_experts", _experts)
