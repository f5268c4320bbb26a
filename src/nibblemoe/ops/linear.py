"""The custom op `nibblemoe::fp4_linear`, under `Fp4Linear` and `Fp4GroupedLinear`."""

from typing import Any

import torch

from nibblemoe.kernels import cpu
from nibblemoe.kernels.spec import LinearSpec, Packed
from nibblemoe.ops.checks import check_activations, check_tensors
from nibblemoe.ops.experts import check_beside_weights, check_layout
from nibblemoe.ops.library import define, gpu_kernels


def _run(x: torch.Tensor, *stored: Any) -> torch.Tensor:
    layer, kernels = checked(stored[4], x, stored[0]), gpu_kernels("gemm.linear") if x.is_cuda else cpu
    rows = x.reshape(-1, layer.groups, layer.columns)
    return kernels.run_linear(layer, rows, Packed(*stored[:4])).view(*x.shape[:-1], layer.rows)


def _fake(x: torch.Tensor, *stored: Any) -> torch.Tensor:
    rows = checked(stored[4], x, stored[0]).rows
    return x.new_empty((*x.shape[:-1], rows))


_op = define(
    "fp4_linear(Tensor x, Tensor weights, Tensor factors, Tensor? bias, Tensor input_scales, str layer) -> Tensor",
    _run,
    _fake,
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
