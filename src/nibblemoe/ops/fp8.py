"""The custom op `nibblemoe::fp8_linear`: a linear layer with FP8 weights, on a GPU. Activations are not rounded."""

from typing import Any

import torch

from nibblemoe.kernels.block import Dense
from nibblemoe.ops.checks import check_activations, check_devices
from nibblemoe.ops.library import define, gpu_kernels


def fp8_linear(x: torch.Tensor, layer: Dense) -> torch.Tensor:
    return _op(x, *layer[:3], *layer.block)


def _fake(x: torch.Tensor, codes: torch.Tensor, *rest: Any) -> torch.Tensor:
    check_activations("x", x.dtype, True)
    check_devices(x=x, weight=codes)
    if x.shape[-1:] != codes.shape[1:]:
        raise ValueError(f"x must be [..., {codes.shape[1]}], got {tuple(x.shape)}")
    return x.new_empty((*x.shape[:-1], len(codes)))


def _run(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, bias: Any, *block: Any) -> torch.Tensor:
    _fake(x, codes)
    return gpu_kernels("decode.linear").linear(x, Dense(codes, scales, bias, block))


_op = define(
    "fp8_linear(Tensor x, Tensor codes, Tensor scales, Tensor? bias, int block_rows, int block_columns) -> Tensor",
    _run,
    _fake,
)
