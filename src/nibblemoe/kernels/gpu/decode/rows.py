"""The rows that a block's GEMVs read: embedding, the residual sum, RMSNorm, and an MLP's activation."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from nibblemoe.formats.activation import Curve
from nibblemoe.kernels import block
from nibblemoe.kernels.block import Input
from nibblemoe.kernels.gpu.elementwise.activation import gated
from nibblemoe.kernels.gpu.runtime import pdl
from nibblemoe.kernels.gpu.runtime.launch import Launch
from nibblemoe.kernels.gpu.runtime.strides import power_of_two

_POSITION, _LENGTH = tl.constexpr(block.POSITION), tl.constexpr(block.LENGTH)
_PI = tl.constexpr(math.pi)


@dataclass(frozen=True)
class Prologue:
    """The constants of an `Input`."""

    size: int
    multiplier: float
    eps: float
    offset: float
    activation: Curve | None

    @staticmethod
    def of(given: Input) -> "Prologue":
        eps, offset = given.norm[1:] if given.norm else (0.0, 0.0)
        return Prologue(given.x.shape[1], given.multiplier, eps, offset, given.activation)


def operands(given: Input, residual: torch.Tensor | None, finished: torch.Tensor | None) -> tuple:
    """For a kernel to take as one tuple: the input's tensors, where its sum goes, and where the finished rows do."""
    return *given[:4], given.norm.gain if given.norm else None, residual, finished


@triton.jit
def load_row(given: tl.tuple, token: tl.tensor, column: tl.tensor, keep: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Some columns in float32, before any norm, and 0 past the end. Those who `keep` it store the residual sum."""
    x, delta, shared, shared_gate, residual = given[0], given[1], given[2], given[3], given[5]
    at, live = token * P.size + column, column < P.size
    row = tl.load(x + at, live, 0.0).to(tl.float32)
    if P.activation is not None:
        row = gated(row, tl.load(delta + at, live, 0.0).to(tl.float32), tl.constexpr(P.activation))
    elif delta is not None:
        added = tl.load(delta + at, live, 0.0).to(tl.float32)
        if shared is not None:
            share = 1.0 if shared_gate is None else tl.sigmoid(tl.load(shared_gate + token).to(tl.float32))
            added += share * tl.load(shared + at, live, 0.0).to(tl.float32)
        rounded = (row + added * P.multiplier).to(x.dtype.element_ty)
        tl.store(residual + at, rounded, live & keep)
        row = rounded.to(tl.float32)
    return row


@triton.jit
def finish_rows(
    x: tl.tensor, delta: tl.tensor, shared: tl.tensor, shared_gate: tl.tensor, gain: tl.tensor, residual: tl.tensor,
    finished: tl.tensor, P: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """With a norm, BLOCK holds a whole row."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if gain is not None:
        gains = tl.load(gain + column, column < P.size, 0.0).to(tl.float32) + P.offset
    pdl.wait(PDL)
    row = load_row((x, delta, shared, shared_gate, gain, residual), token, column, True, P)
    if gain is not None:
        row *= tl.rsqrt(tl.sum(row * row, 0) / P.size + P.eps) * gains
    tl.store(finished + token * P.size + column, row, column < P.size)


def finish(given: Input, residual: torch.Tensor | None, finished: torch.Tensor) -> Launch:
    tokens, size = given.x.shape
    width = power_of_two(size) if given.norm else 1024
    grid, warps = (tokens, -(-size // width), 1), min(max(width // 512, 1), 16)
    arguments = operands(given, residual, finished)
    return Launch(finish_rows, grid, warps, arguments, (Prologue.of(given), width), last=True)


@triton.jit
def cos_and_sin(angle: tl.tensor) -> tl.tuple:
    """From -pi to pi, where the hardware's are good to 1e-6. `tl.cos` needs a stack, for the largest angles."""
    return libdevice.fast_cosf(angle), libdevice.fast_sinf(angle)


@triton.jit
def embed_tokens(
    table: tl.tensor, frequencies: tl.tensor, tokens: tl.tensor, positions: tl.tensor, progress: tl.tensor,
    x: tl.tensor, cos_sin: tl.tensor, vocabulary: tl.tensor, multiplier: tl.tensor, amplitude: tl.tensor,
    H: tl.constexpr, PAIRS: tl.constexpr, PADDED_PAIRS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Each token's row, and its cosines and then sines. Without `positions` it is a step, and advances `progress`."""
    token, pair = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_PAIRS)
    frequency = tl.load(frequencies + pair, pair < PAIRS, 0.0).to(tl.float32)
    pdl.wait(PDL)
    row = tl.minimum(tl.maximum(tl.load(tokens + token), 0), vocabulary - 1)  # a finished row's padding may be any id
    if positions is None:
        own = progress + 4 * token
        position, length = tl.load(own + _POSITION), tl.load(own + _LENGTH)
        tl.debug_barrier()
        tl.store(own + _POSITION, position + 1)
        tl.store(own + _LENGTH, length + 1)
    else:
        position = tl.load(positions + token)
    for first in tl.static_range(0, H, 4096):
        column = first + tl.arange(0, 4096)
        values = tl.load(table + row * H + column, column < H).to(tl.float32)
        tl.store(x + token * H + column, values * multiplier, column < H)
    turns = (position.to(tl.float32) * frequency).to(tl.float64) * tl.full([], 0.5 / _PI, tl.float64)
    cos, sin = cos_and_sin((turns - tl.floor(turns + 0.5)).to(tl.float32) * (2 * _PI))
    tl.store(cos_sin + token * 2 * PAIRS + pair, cos * amplitude, pair < PAIRS)
    tl.store(cos_sin + token * 2 * PAIRS + PAIRS + pair, sin * amplitude, pair < PAIRS)


def embed(
    table: torch.Tensor, frequencies: torch.Tensor, multiplier: float, amplitude: float, tokens: torch.Tensor,
    positions: torch.Tensor | None, progress: torch.Tensor | None, x: torch.Tensor, cos_sin: torch.Tensor,
) -> Launch:  # fmt: skip
    arguments = table, frequencies, tokens, positions, progress, x, cos_sin, len(table), multiplier, amplitude
    constants = table.shape[1], len(frequencies), power_of_two(len(frequencies))
    return Launch(embed_tokens, (len(x), 1, 1), 4, arguments, constants, ("tokens", "positions"))
