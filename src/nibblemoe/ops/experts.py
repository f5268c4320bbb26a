"""The custom op `nibblemoe::fp4_experts`: one whole layer, from tokens and their routing to the combined output."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from nibblemoe.kernels import cpu
from nibblemoe.kernels.spec import MAX_TOP_K, LayerSpec, Packed
from nibblemoe.kernels.tuning.device import gpu_of
from nibblemoe.ops.autograd import Backward, Gradients, refuse_rounded
from nibblemoe.ops.checks import (
    FLOATS,
    INDICES,
    check_activations,
    check_beside_weights,
    check_dtype,
    check_layout,
    check_tensors,
)
from nibblemoe.ops.frozen import FrozenFp4
from nibblemoe.ops.library import define, gpu_kernels
from nibblemoe.ops.staged import Staged


def _run(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *stored: Any) -> torch.Tensor:
    layer, up, down = checked(stored[8], x, ids, weights, stored[0]), Packed(*stored[:4]), Packed(*stored[4:8])
    return (gpu_kernels("moe.experts") if x.is_cuda else cpu).run_experts(layer, x, ids, weights, up, down)


def _fake(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *stored: Any) -> torch.Tensor:
    checked(stored[8], x, ids, weights, stored[0])
    return x.new_empty(x.shape)


def in_stages(layer: LayerSpec, up: FrozenFp4, down: FrozenFp4) -> Staged:
    return Staged(up, down, layer.experts, layer.gated, layer.activation, layer.weight_on_input)


def _backward(
    gradient: torch.Tensor, wanted: Sequence[bool], x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor,
    *stored: Any,
) -> Gradients:  # fmt: skip
    layer, up, down = LayerSpec.from_text(stored[8]), Packed(*stored[:4]), Packed(*stored[4:8])
    if layer.precision != "w4a16":
        return refuse_rounded(layer.precision, gradient, wanted, x, ids, weights)
    staged = in_stages(layer, FrozenFp4(up, layer.weights[0].to_text()), FrozenFp4(down, layer.weights[1].to_text()))
    return staged.gradients(gradient, wanted, x, ids, weights)


def define_layer(name: str, run: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """An op that computes the layer, from x, ids, weights, both GEMMs' `Packed` and the spec."""
    schema = (
        f"{name}(Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor up, Tensor up_factors, Tensor? up_bias, "
        "Tensor up_input_scales, Tensor down, Tensor down_factors, Tensor? down_bias, Tensor down_input_scales, "
        "str layer) -> Tensor"
    )
    return define(schema, run, _fake, Backward(_backward, inputs=3))


_op = define_layer("fp4_experts", _run)


def fp4_experts(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, up: Packed, down: Packed, layer: str
) -> torch.Tensor:
    check_tensors(x=x, topk_ids=ids, topk_weights=weights)
    return _op(x, ids, weights, *up, *down, layer)


def checked(text: str, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, stored: torch.Tensor) -> LayerSpec:
    layer = LayerSpec.from_text(text)
    check_call(layer.hidden, stored.device, x, ids, weights)
    check_layout(stored, layer.block_scaled)
    return layer


def check_call(hidden: int, device: torch.device, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> None:
    check_tensors(x=x, topk_ids=ids, topk_weights=weights)
    if x.ndim != 2 or x.shape[1] != hidden:
        raise ValueError(f"x must be [T, {hidden}], got {tuple(x.shape)}")
    if ids.ndim != 2 or ids.shape[0] != x.shape[0] or not 1 <= ids.shape[1] <= MAX_TOP_K:
        raise ValueError(f"topk_ids must be [{x.shape[0]}, k] with k from 1 to {MAX_TOP_K}, got {tuple(ids.shape)}")
    if weights.shape != ids.shape:
        raise ValueError(f"topk_weights must be {tuple(ids.shape)} like topk_ids, got {tuple(weights.shape)}")
    check_beside_weights(device, x=x, topk_ids=ids, topk_weights=weights)
    check_activations("x", x.dtype, x.is_cuda)
    check_dtype("topk_ids", ids, INDICES)
    check_dtype("topk_weights", weights, FLOATS)


def activations(
    text: str, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, up: Packed, down: Packed
) -> torch.Tensor:
    layer = checked(text, x, ids, weights, up.weights)
    return (gpu_kernels("moe.experts") if x.is_cuda else cpu).activations(layer, x, ids, weights, up, down)


def check_device(precision: str, device: torch.device) -> None:
    """Refuse a device that cannot run a layer of this precision, before anything is moved there."""
    if device.type in ("cpu", "meta"):
        return
    if precision == "w4i8":
        raise RuntimeError(f"precision 'w4i8' runs only on the CPU, not on {device}")
    if not (gpu := gpu_of(device)).fp8 and precision == "w4a8":
        name = torch.cuda.get_device_name(device)
        raise RuntimeError(f"precision 'w4a8' needs FP8, from sm_89 on, and {name} is sm_{gpu.arch}")
    gpu_kernels("moe.experts")


def warm_up(layer: LayerSpec, up: Packed, down: Packed, max_tokens: int, top_k: int | None, dtype: torch.dtype) -> None:
    if not isinstance(max_tokens, int) or max_tokens < 0:
        raise ValueError(f"max_tokens must be a whole number of at least 0, got {max_tokens!r}")
    if top_k is not None and (not isinstance(top_k, int) or not 1 <= top_k <= MAX_TOP_K):
        raise ValueError(f"top_k must be a whole number from 1 to {MAX_TOP_K}, got {top_k!r}")
    check_activations("dtype", dtype, up.weights.is_cuda)
    if up.weights.is_cuda:
        gpu_kernels("moe.experts").warm_up(
            layer, up, down, max_tokens, range(1, MAX_TOP_K + 1) if top_k is None else [top_k], dtype
        )
    elif up.weights.is_cpu:
        cpu.kernel_for(layer.format, layer.precision)
