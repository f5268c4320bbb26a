"""Experts in FP8 or wider, in plain PyTorch: one expert at a time, in the order of their ids."""

from functools import cache

import torch
from torch.nn import functional

from nibblemoe.kernels.spec import Unpacked, UnpackedSpec


def run_experts(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, up: Unpacked, down: Unpacked, layer: UnpackedSpec
) -> torch.Tensor:
    out, inner = x.new_zeros(x.shape, dtype=torch.float32), down.weights.shape[2]
    for expert in ids[(ids >= 0) & (ids < len(down.weights))].unique().tolist():
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        first, second = _matrix(up, expert, layer.up_block, x), _matrix(down, expert, layer.down_block, x)
        step = 1 if layer.batch_invariant else len(tokens)  # the BLAS orders its sums by the problem's shape
        for token, slot in zip(tokens.split(step), slots.split(step), strict=True):
            weight = weights[token, slot, None].float()
            rows = functional.linear(x[token].to(first.dtype), first).float()
            rows = _biased(rows * weight if layer.weight_on_input else rows, up, expert)
            rows = layer.activation.apply(rows[:, :inner] if len(first) > inner else None, rows[:, -inner:])
            rows = _biased(functional.linear(rows.to(second.dtype), second).float(), down, expert)
            out.index_add_(0, token, rows if layer.weight_on_input else rows * weight)
    return out.to(x.dtype)


def _biased(rows: torch.Tensor, stack: Unpacked, expert: int) -> torch.Tensor:
    return rows if stack.bias is None else rows + stack.bias[expert]


def _matrix(stack: Unpacked, expert: int, block: int, x: torch.Tensor) -> torch.Tensor:
    """In float32, unless it and x are both bfloat16: widening it would then take longer than multiplying."""
    stored = stack.weights[expert]
    if stack.scales is None:
        return stored if stored.dtype == x.dtype == torch.bfloat16 else stored.float()
    values = _fp8_values().index_select(0, stored.flatten().int()).view(stored.shape)
    whole = stored.shape[1] // block
    values[:, : whole * block].unflatten(1, (whole, block)).mul_(stack.scales[expert, :, :whole, None])
    values[:, whole * block :].mul_(stack.scales[expert, :, -1:])
    return values


@cache
def _fp8_values() -> torch.Tensor:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float()
