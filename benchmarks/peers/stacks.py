"""The peers' view of a layer: one stack of matrices for gate and up together, and one for down."""

from typing import NamedTuple

import torch
from torch.nn import functional

from nibblemoe.formats.spec import format_named
from nibblemoe.measure.inputs import Weights
from nibblemoe.measure.shapes import Shape

GATED_ACTIVATIONS = ("silu", "swiglu_oai")


class Stack(NamedTuple):
    codes: torch.Tensor  # uint8 [E, N, K/2]
    scales: torch.Tensor  # uint8 [E, N, K/block]
    global_scale: torch.Tensor  # float32 [E]
    bias: torch.Tensor | None  # bfloat16 [E, N]


def stacks(
    shape: Shape, weights: Weights, *, padded: tuple[int, int] | None = None, interleaved: bool = False
) -> tuple[Stack, Stack]:
    """Gate then up [E, 2I, H], or their rows in turn; and down [E, H, I]. `padded` is (H, I), filled with zeros."""
    if weights.gate is None or shape.activation not in GATED_ACTIVATIONS:
        raise ValueError(f"the peers are driven with a gate and one of {', '.join(GATED_ACTIVATIONS)}, got {shape}")
    hidden, inner = padded or (shape.hidden, shape.inner)
    block = format_named(shape.format).block

    def stack(name: str, n: int, k: int) -> Stack:
        weight, bias = getattr(weights, name), getattr(weights, f"{name}_bias")
        codes, scales = _grown(weight.codes, n, k // 2), _grown(weight.scales.view(torch.uint8), n, k // block)
        return Stack(codes, scales, weight.global_scale, None if bias is None else _grown(bias, n))

    def join(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        return torch.stack([first, second], 2 if interleaved else 1).flatten(1, 2)

    gate, up = stack("gate", inner, hidden), stack("up", inner, hidden)
    bias = None if gate.bias is None or up.bias is None else join(gate.bias, up.bias)
    fused = Stack(join(gate.codes, up.codes), join(gate.scales, up.scales), up.global_scale, bias)
    return fused, stack("down", hidden, inner)


def _grown(tensor: torch.Tensor, *sizes: int) -> torch.Tensor:
    """A copy, so that two peers built from one set of weights share no cache lines."""
    growth = [size - old for size, old in zip(sizes, tensor.shape[1:], strict=True)]
    return functional.pad(tensor, [side for extra in reversed(growth) for side in (0, extra)])


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
