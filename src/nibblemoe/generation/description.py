"""A decoder as data: what a fused step computes, on any device. It refers to the model's own tensors and copies none.

x += multiplier * mixer(norm(x))
x += multiplier * (experts(norm(x)) + mlp(norm(x)))
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from nibblemoe.formats.activation import Curve
from nibblemoe.kernels.block import DeltaHeads, Dense, Fp4Dense, Heads, Norm
from nibblemoe.layers.adapted import Updates
from nibblemoe.layers.protocol import Experts


@dataclass(frozen=True)
class Linear:
    rows: int
    call: Callable[[torch.Tensor], torch.Tensor]  # for many tokens
    stored: Dense | Fp4Dense | None  # for a GEMV, if one can read it
    update: "Update | None" = None  # which `call` includes, and `stored` lacks


@dataclass(frozen=True)
class Update:
    """An adapter's scale * b @ a, for one linear layer."""

    a: Linear
    b: torch.Tensor
    scale: float


@dataclass(frozen=True)
class Attention:
    heads: Heads
    inputs: tuple[Linear, ...]  # q, k and v
    output: Linear
    weights: tuple[torch.Tensor | None, ...]  # the gains of q and of k, and the sinks


@dataclass(frozen=True)
class DeltaNet:
    heads: DeltaHeads
    inputs: tuple[Linear, ...]  # qkv, z, b and a
    output: Linear
    weights: tuple[torch.Tensor, ...]  # the convolution's [channels, 1, taps], A_log, dt_bias and the norm's gain


@dataclass(frozen=True)
class Mlp:
    inputs: tuple[Linear, ...]  # gate, up, and for some shared experts one row whose sigmoid multiplies the output
    output: Linear
    activation: Curve


@dataclass(frozen=True)
class Routed:
    router: Linear
    top_k: int
    rule: dict[str, Any]  # keywords of `ops.route`
    experts: Experts
    updates: Updates = ()


@dataclass(frozen=True)
class Block:
    mixer_norm: Norm
    mixer: Attention | DeltaNet
    mlp_norm: Norm
    routed: Routed | None
    mlp: Mlp | None  # the shared experts, or all of a dense layer

    def linears(self) -> Iterator[Linear]:
        for part in self.mixer, self.mlp:
            yield from (*part.inputs, part.output) if part else ()
        yield from [self.routed.router] if self.routed else []


@dataclass(frozen=True)
class Description:
    embedding: torch.Tensor
    frequencies: torch.Tensor  # of RoPE
    amplitude: float  # of its cosines and sines
    blocks: tuple[Block, ...]
    norm: Norm
    head: Linear
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_divisor: float = 1.0
