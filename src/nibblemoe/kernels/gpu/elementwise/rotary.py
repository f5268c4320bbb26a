"""Rotary position embedding of q and k in one launch. A program turns a few heads of one token."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from nibblemoe.kernels.gpu.runtime import pdl
from nibblemoe.kernels.gpu.runtime.launch import Launch
from nibblemoe.kernels.gpu.runtime.strides import alignment, as_rows, power_of_two, run_on_rows
from nibblemoe.kernels.tuning.device import Gpu

VALUES, WARPS = 1024, 2  # of a program


@dataclass(frozen=True)
class Heads:
    """The compile-time description of q or of k."""

    count: int
    size: int
    width: int  # of the part that turns
    at_end: bool
    interleaved: bool
    inplace: bool

    @property
    def start(self) -> int:
        return self.size - self.width if self.at_end else 0

    @property
    def pairs(self) -> int:
        return power_of_two(self.width // 2)

    @property
    def copied(self) -> int:
        return 0 if self.inplace else self.size - self.width

    @property
    def copy_block(self) -> int:
        return min(power_of_two(self.copied), 512)

    @property
    def together(self) -> int:
        return max(VALUES // max(2 * self.pairs, self.copy_block // 2), 1)

    @property
    def programs(self) -> int:
        return -(-self.count // self.together)


@triton.jit
def _rotate(
    x: tl.tensor, out: tl.tensor, strides: tl.tuple, token: tl.tensor, block: tl.tensor, angles: tl.tuple,
    S: tl.constexpr, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    head = (block * S.together + tl.arange(0, S.together)[:, None]).to(tl.int64)
    x += (token * strides[0] + head * strides[1]) * UNIT
    out += (token * strides[2] + head * strides[3]) * UNIT
    pair = tl.arange(0, S.pairs)[None, :]
    if S.interleaved:
        column = S.start + tl.arange(0, 2 * S.pairs)[None, :]
        live = (head < S.count) & (column < S.start + S.width)
        a, b = tl.split(tl.load(x + column, live).reshape(S.together, S.pairs, 2))
    else:
        column = S.start + pair
        live = (head < S.count) & (pair < S.width // 2)
        a, b = tl.load(x + column, live), tl.load(x + column + S.width // 2, live)
    entry, known, sign = angles
    entry, _ = tl.broadcast(entry + pair, head)  # each thread reads its own angles, and none are exchanged
    cos = tl.load(entry, known & (pair < S.width // 2), float("nan")).to(tl.float32)
    sin = tl.load(entry + S.width // 2, known & (pair < S.width // 2), 0.0).to(tl.float32) * sign
    for first in range(0, S.copied, S.copy_block):
        index = first + tl.arange(0, S.copy_block)[None, :]
        still, wanted = index + (0 if S.at_end else S.width), (head < S.count) & (index < S.copied)
        tl.store(out + still, tl.load(x + still, wanted), wanted)
    a, b = a.to(tl.float32), b.to(tl.float32)
    a, b = a * cos - b * sin, b * cos + a * sin
    if S.interleaved:
        tl.store(out + column, tl.join(a, b).reshape(S.together, 2 * S.pairs), live)
    else:
        tl.store(out + column, a, live)
        tl.store(out + column + S.width // 2, b, live)


@triton.jit
def rope_kernel(
    q: tl.tensor, k: tl.tensor, q_out: tl.tensor, k_out: tl.tensor, positions: tl.tensor, cos_sin: tl.tensor,
    entries: tl.tensor, sign: tl.tensor, table_stride: tl.tensor,
    q_token: tl.tensor, q_head: tl.tensor, q_out_token: tl.tensor, q_out_head: tl.tensor,
    k_token: tl.tensor, k_head: tl.tensor, k_out_token: tl.tensor, k_out_head: tl.tensor,
    Q: tl.constexpr, K: tl.constexpr, UNIT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`q_token` and the like are strides. `sign` is -1 for the inverse."""
    token = (tl.program_id(0) // (Q.programs + K.programs)).to(tl.int64)
    block = tl.program_id(0) % (Q.programs + K.programs)
    pdl.wait(PDL)
    position = tl.load(positions + token).to(tl.int64)
    angles = cos_sin + position * table_stride * UNIT, (position >= 0) & (position < entries), sign
    if block < Q.programs:
        _rotate(q, q_out, (q_token, q_head, q_out_token, q_out_head), token, block, angles, Q, UNIT)
    elif K.count > 0:
        _rotate(k, k_out, (k_token, k_head, k_out_token, k_out_head), token, block - Q.programs, angles, K, UNIT)


def schedule(
    gpu: Gpu, q: torch.Tensor, k: torch.Tensor | None, q_out: torch.Tensor, k_out: torch.Tensor | None,
    positions: torch.Tensor, cos_sin: torch.Tensor, interleaved: bool, at_end: bool, inverse: bool,
) -> list[Launch]:  # fmt: skip
    unit, unaligned = alignment(q=q, k=k, q_out=q_out, k_out=k_out, cos_sin=cos_sin)
    entries, width = cos_sin.shape
    strides, sides = [cos_sin.stride(0)], []
    for x, out in (q, q_out), (k, k_out):
        if x is None or out is None:
            strides += [0] * 4
            sides.append(Heads(0, width, width, at_end, interleaved, True))
        else:
            strides += [*x.stride()[:2], *out.stride()[:2]]
            sides.append(Heads(x.shape[1], x.shape[2], width, at_end, interleaved, x is out))
    numbers = entries, -1.0 if inverse else 1.0, *(stride // unit for stride in strides)
    grid = len(q) * sum(side.programs for side in sides), 1, 1
    arguments = q, k, q_out, k_out, positions, cos_sin, *numbers
    return [Launch(rope_kernel, grid, WARPS, arguments, (*sides, unit), (*unaligned, "positions"), last=True)]


def rope(q: torch.Tensor, k: torch.Tensor | None, positions: torch.Tensor, cos_sin: torch.Tensor, *rest: Any) -> None:
    style, (q_out, k_out) = rest[:3], rest[3:] or (q, k)
    outputs = q_out, None if k is None else k_out
    run_on_rows(schedule, (q, k), outputs, positions.contiguous(), as_rows(cos_sin), *style, kept=2)
