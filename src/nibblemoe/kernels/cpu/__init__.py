"""The layers on the CPU: a kernel that Numba compiles on first use, and plain PyTorch where that cannot be had."""

from collections.abc import Callable

import torch
from torch.nn import functional

from nibblemoe.kernels.block import Dense
from nibblemoe.kernels.cpu import fused, plain
from nibblemoe.kernels.cpu.choice import block_kernel, kernel_for
from nibblemoe.kernels.cpu.decode import launches
from nibblemoe.kernels.cpu.queue import Queue
from nibblemoe.kernels.cpu.threads import fork_safe
from nibblemoe.kernels.spec import LayerSpec, LinearSpec, Packed, WeightSpec

__all__ = ["activations", "dequantize", "kernel_for", "run_experts", "run_grouped", "run_linear", "run_row"]
_Run = Callable[..., torch.Tensor]


def _either(compiled: _Run, fallback: _Run) -> _Run:
    def run(layer: LayerSpec | LinearSpec, *arguments: object) -> torch.Tensor:
        kernel = kernel_for(layer.format, layer.precision)
        return compiled(kernel, layer, *arguments) if kernel else fallback(layer, *arguments)

    return fork_safe(run)


run_experts = _either(fused.run_experts, plain.run_experts)
run_linear = _either(fused.run_linear, plain.run_linear)
activations = _either(fused.activations, plain.activations)


@fork_safe
def run_grouped(spec: WeightSpec, rows: torch.Tensor, packed: Packed, offsets: torch.Tensor) -> torch.Tensor:
    layer, bounds = spec.as_layer(len(offsets) - 1), offsets.long().cummax(0).values
    ids = torch.searchsorted(bounds, torch.arange(len(rows), device="cpu"), right=True) - 1
    ids[ids == layer.experts] = -1
    return _either(fused.run_grouped, plain.run_grouped)(layer, rows, ids, packed)


@fork_safe
def dequantize(spec: WeightSpec, packed: Packed, out: torch.Tensor) -> None:
    plain.dequantize(spec.as_layer(len(out)).up, packed, out)


@fork_safe
def run_row(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """A linear layer on one token, all in bfloat16."""
    if not block_kernel("dense.multiply"):
        return functional.linear(x, weight, bias)
    if missing := -x.numel() % 16:
        x, weight = functional.pad(x, (0, missing)), functional.pad(weight, (0, missing))
    layer = Dense(weight.contiguous(), None, None if bias is None else bias.contiguous())
    return launches.multiply(Queue(), x.float().reshape(1, -1).contiguous(), layer).bfloat16().view(*x.shape[:-1], -1)
