"""The custom op `nibblemoe::fp4_linear`, under `Fp4Linear` and `Fp4GroupedLinear`."""

from collections.abc import Sequence
from typing import Any

import torch

from nibblemoe.kernels import cpu
from nibblemoe.kernels.spec import LinearSpec, Packed
from nibblemoe.ops.autograd import Backward, Gradients, refuse_rounded
from nibblemoe.ops.checks import check_activations, check_beside_weights, check_layout, check_tensors
from nibblemoe.ops.frozen import few_at_a_time, working_dtype
from nibblemoe.ops.library import define, gpu_kernels
from nibblemoe.ops.packed import PackedWeight, dequantize_fp4


def _run(x: torch.Tensor, *stored: Any) -> torch.Tensor:
    layer, kernels = checked(stored[4], x, stored[0]), gpu_kernels("gemm.linear") if x.is_cuda else cpu
    rows = x.reshape(-1, layer.groups, layer.columns)
    return kernels.run_linear(layer, rows, Packed(*stored[:4])).view(*x.shape[:-1], layer.rows)


def _fake(x: torch.Tensor, *stored: Any) -> torch.Tensor:
    rows = checked(stored[4], x, stored[0]).rows
    return x.new_empty((*x.shape[:-1], rows))


def _backward(gradient: torch.Tensor, wanted: Sequence[bool], x: torch.Tensor, *stored: Any) -> Gradients:
    if (precision := LinearSpec.from_text(stored[4]).precision) != "w4a16":
        return refuse_rounded(precision, gradient, wanted, x)
    return (_transposed_op(gradient, stored[0], stored[1], stored[4]),)


def _allocate_transposed(y: torch.Tensor, weights: torch.Tensor, factors: torch.Tensor, text: str) -> torch.Tensor:
    return y.new_empty((*y.shape[:-1], LinearSpec.from_text(text).columns))


def _transposed(y: torch.Tensor, weights: torch.Tensor, factors: torch.Tensor, text: str) -> torch.Tensor:
    """y @ W, on a few groups' dequantised weights at a time."""
    layer, out = LinearSpec.from_text(text), _allocate_transposed(y, weights, factors, text)
    weight, dtype = PackedWeight(Packed(weights, factors, None), layer.weights[0].to_text()), working_dtype(y.device)
    rows, results = y.reshape(-1, layer.groups, layer.rows), out.view(-1, layer.groups, layer.columns)
    with torch.autocast(y.device.type, enabled=False):
        for groups in few_at_a_time(layer.groups, layer.rows * layer.columns, y.device):
            product = rows[:, groups].transpose(0, 1).to(dtype) @ dequantize_fp4(weight, dtype, experts=groups)
            results[:, groups] = product.transpose(0, 1)
    return out


_transposed_op = define(
    "_fp4_linear_transposed(Tensor y, Tensor weights, Tensor factors, str layer) -> Tensor",
    _transposed,
    _allocate_transposed,
)
_op = define(
    "fp4_linear(Tensor x, Tensor weights, Tensor factors, Tensor? bias, Tensor input_scales, str layer) -> Tensor",
    _run,
    _fake,
    Backward(_backward, inputs=1, linear=True),
)


def fp4_linear(x: torch.Tensor, packed: Packed, layer: str) -> torch.Tensor:
    check_tensors(x=x)
    return _op(x, *packed, layer)


def checked(text: str, x: torch.Tensor, stored: torch.Tensor) -> LinearSpec:
    check_tensors(x=x)
    layer = LinearSpec.from_text(text)
    last = (layer.groups, layer.columns) if layer.grouped else (layer.columns,)
    if x.shape[-len(last) :] != last:
        raise ValueError(f"x must be [..., {', '.join(map(str, last))}], got {tuple(x.shape)}")
    check_beside_weights(stored.device, x=x)
    check_layout(stored, layer.block_scaled)
    check_activations("x", x.dtype, stored.is_cuda)
    return layer
