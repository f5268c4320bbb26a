"""The custom op `nibblemoe::fp4_linear`, under `Fp4Linear` and `Fp4GroupedLinear`."""

from typing import Any

import torch

from nibblemoe.kernels import cpu
from nibblemoe.kernels.spec import LinearSpec, Packed
from nibblemoe.ops.checks import check_activations, check_tensors
from nibblemoe.ops.experts import check_beside_weights, check_layout
from nibblemoe.ops.library import define, gpu_kernels


def _run(x: torch.Tensor, *stored: Any) -> torch.Tensor:
    layer, packed = LinearSpec.from_text(stored[4]), Packed(*stored[:4])
    check_call(layer, x, packed.weights)
    rows = x.reshape(-1, layer.groups, layer.columns)
    kernels = gpu_kernels("gemm.linear") if x.is_cuda else cpu
    return kernels.run_linear(layer, rows, packed).view(*x.shape[:-1], layer.rows)


def _fake(x: torch.Tensor, *stored: Any) -> torch.Tensor:
    layer = LinearSpec.from_text(stored[4])
    check_call(layer, x, stored[0])
    return x.new_empty((*x.shape[:-1], layer.rows))


_op = define(
    "fp4_linear(Tensor x, Tensor weights, Tensor factors, Tensor? bias, Tensor input_scales, str layer) -> Tensor",
    _run,
    _fake,
)


def fp4_linear(x: torch.Tensor, packed: Packed, layer: str) -> torch.Tensor:
    check_tensors(x=x)
    return _op(x, *packed, layer)


def check_call(layer: LinearSpec, x: torch.Tensor, stored: torch.Tensor) -> None:
    check_tensors(x=x)
    last = (layer.groups, layer.columns) if layer.grouped else (layer.columns,)
    if x.shape[-len(last) :] != last:
        raise ValueError(f"x must be [..., {', '.join(map(str, last))}], got {tuple(x.shape)}")
    check_beside_weights(stored.device, x=x)
    check_layout(stored, layer.block_scaled)
    check_activations("x", x.dtype, stored.is_cuda)
