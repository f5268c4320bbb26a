"""The layers on the CPU: a kernel that Numba compiles on first use, and plain PyTorch where that cannot be had."""

import torch

from nibblemoe.kernels.cpu import fused, plain
from nibblemoe.kernels.cpu.choice import bf16_gemv_kernel, kernel_for
from nibblemoe.kernels.cpu.threads import fork_safe
from nibblemoe.kernels.spec import LayerSpec, LinearSpec, Packed, WeightSpec

__all__ = ["activations", "dequantize", "kernel_for", "run_experts", "run_grouped", "run_linear", "run_row"]


@fork_safe
def run_experts(
    layer: LayerSpec, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, up: Packed, down: Packed
) -> torch.Tensor:
    if kernel := kernel_for(layer.format, layer.precision):
        return fused.run_experts(kernel, layer, x, ids, weights, up, down)
    return plain.run_experts(layer, x, ids, weights, up, down)


@fork_safe
def run_linear(layer: LinearSpec, x: torch.Tensor, packed: Packed) -> torch.Tensor:
    """[T, G, K] to [T, G, N], contiguous."""
    if kernel := kernel_for(layer.format, layer.precision):
        return fused.run_linear(kernel, layer, x, packed)
    return plain.run_linear(layer, x, packed)


@fork_safe
def run_grouped(spec: WeightSpec, rows: torch.Tensor, packed: Packed, offsets: torch.Tensor) -> torch.Tensor:
    layer, bounds = spec.as_layer(len(offsets) - 1), offsets.long().cummax(0).values
    ids = torch.searchsorted(bounds, torch.arange(len(rows), device="cpu"), right=True) - 1
    ids[ids == layer.experts] = -1
    if kernel := kernel_for(layer.format, layer.precision):
        return fused.run_grouped(kernel, layer, rows, ids, packed)
    return plain.run_grouped(layer, rows, ids, packed)


@fork_safe
def dequantize(spec: WeightSpec, packed: Packed, out: torch.Tensor) -> None:
    plain.dequantize(spec.as_layer(len(out)).up, packed, out)


@fork_safe
def run_row(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """A linear layer on one token, all in bfloat16."""
    if kernel := bf16_gemv_kernel():
        return fused.run_row(kernel, x, weight, bias)
    return torch.nn.functional.linear(x, weight, bias)


@fork_safe
def activations(
    layer: LayerSpec, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, up: Packed, down: Packed
) -> torch.Tensor:
    """For checks: the very values that `run_experts` gives the down GEMM, [T, k, I], before they are rounded."""
    if kernel := kernel_for(layer.format, layer.precision):
        return fused.activations(kernel, layer, x, ids, weights, up)
    return plain.activations(layer, x, ids, weights, up)
