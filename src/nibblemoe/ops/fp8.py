"""A linear layer with FP8 weights: the GPU's op `fp8_linear`, and a twin for any device. Neither rounds activations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from nibblemoe.formats.fp8 import Fp8Matrix
from nibblemoe.kernels.block import Dense
from nibblemoe.ops.autograd import Backward, Gradients, differentiable, wanting_gradients
from nibblemoe.ops.checks import check_activations, check_devices
from nibblemoe.ops.library import define, gpu_kernels


def fp8_linear(x: torch.Tensor, layer: Dense) -> torch.Tensor:
    return _op(x, *layer[:3], *layer.block)


def expanded_fp8_linear(x: torch.Tensor, layer: Dense) -> torch.Tensor:
    """The weights are dequantised for the call, and again for a backward pass, so that autograd keeps no copy."""
    run: Any = _differentiable if wanting_gradients([x]) else _expanded
    return run(x, *layer[:3], *layer.block)


def _values(codes: torch.Tensor, scales: torch.Tensor, block: Any, dtype: torch.dtype) -> torch.Tensor:
    return Fp8Matrix(codes.view(torch.float8_e4m3fn), scales, block).dequantize().to(dtype)


def _expanded(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, bias: Any, *block: Any) -> torch.Tensor:
    return functional.linear(x, _values(codes, scales, block, x.dtype), None if bias is None else bias.to(x.dtype))


def _backward(gradient: torch.Tensor, wanted: Sequence[bool], x: torch.Tensor, *stored: Any) -> Gradients:
    return (gradient @ _values(stored[0], stored[1], stored[3:], gradient.dtype),)


def _fake(x: torch.Tensor, codes: torch.Tensor, *rest: Any) -> torch.Tensor:
    check_activations("x", x.dtype, True)
    check_devices(x=x, weight=codes)
    if x.shape[-1:] != codes.shape[1:]:
        raise ValueError(f"x must be [..., {codes.shape[1]}], got {tuple(x.shape)}")
    return x.new_empty((*x.shape[:-1], len(codes)))


def _run(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, bias: Any, *block: Any) -> torch.Tensor:
    _fake(x, codes)
    return gpu_kernels("decode.linear").linear(x, Dense(codes, scales, bias, block))


_ARGUMENTS = "(Tensor x, Tensor codes, Tensor scales, Tensor? bias, int block_rows, int block_columns) -> Tensor"
_op = define(f"fp8_linear{_ARGUMENTS}", _run, _fake)
_differentiable = differentiable(
    f"expanded_fp8_linear{_ARGUMENTS}", _expanded, Backward(_backward, inputs=1, linear=True)
)
