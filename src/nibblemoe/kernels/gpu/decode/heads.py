"""What attention's kernels share: finding the cache, QK-norm and RoPE on some heads of a token, and the sink."""

import triton
import triton.language as tl

from nibblemoe.kernels import block

LOG2_E = tl.constexpr(1.4426950408889634)
_LENGTH, _START = tl.constexpr(block.LENGTH), tl.constexpr(block.START)
_ADDRESS, _ROOM, _BASE = tl.constexpr(block.ADDRESS), tl.constexpr(block.ROOM), tl.constexpr(block.BASE)


@triton.jit
def find(cache: tl.tensor, progress: tl.tensor, like: tl.tensor, kv_head: tl.tensor, A: tl.constexpr) -> tl.tuple:
    """Some heads' keys and values, for the sequence of the grid's last axis; the rows of its START and its LENGTH."""
    sequence, batch = tl.program_id(2), tl.num_programs(2)
    address = tl.multiple_of(tl.load(cache + _ADDRESS, cache_modifier=".cg").to(like.dtype), 16)
    room, base = tl.load(cache + _ROOM, cache_modifier=".cg"), tl.load(cache + _BASE, cache_modifier=".cg").to(tl.int32)
    start = tl.load(progress + 4 * sequence + _START, cache_modifier=".cg")
    length = tl.load(progress + 4 * sequence + _LENGTH, cache_modifier=".cg")
    keys = address + (sequence * A.kv_heads + kv_head) * room * A.size
    return keys, keys + batch * A.kv_heads * room * A.size, start - base, length - base


@triton.jit
def _partner(column: tl.tensor, A: tl.constexpr) -> tl.tensor:
    HALF: tl.constexpr = A.rotary // 2
    return tl.where(column < HALF, column + HALF, tl.where(column < A.rotary, column - HALF, column))


@triton.jit
def coefficients(gain: tl.tensor, cos_sin: tl.tensor, head: tl.tensor, A: tl.constexpr) -> tl.tuple:
    """What a column and its partner are multiplied by, for heads [G, 1]. It needs no q or k, so can come early."""
    HALF: tl.constexpr = A.rotary // 2
    column = tl.arange(0, A.padded)[None, :]
    turned = column < A.rotary
    own = tl.load(cos_sin + column % HALF, turned, 1.0, cache_modifier=".cg")
    other = tl.load(cos_sin + HALF + column % HALF, turned, 0.0, cache_modifier=".cg") * tl.where(column < HALF, -1, 1)
    if gain is not None:
        if A.norm == "all":
            gain += head * A.size
        own *= tl.load(gain + column, column < A.size, 0.0).to(tl.float32) + A.offset
        other *= tl.load(gain + _partner(column, A), column < A.size, 0.0).to(tl.float32) + A.offset
    return own, other


@triton.jit
def norm_and_turn(
    row: tl.tensor, head: tl.tensor, terms: tl.tuple, COUNT: tl.constexpr, STRIDE: tl.constexpr, A: tl.constexpr
) -> tl.tensor:
    """Heads [G, 1] of a token's COUNT, as float32 [G, padded size]."""
    column = tl.arange(0, A.padded)[None, :]
    own = tl.load(row + head * STRIDE + column, column < A.size, 0.0, cache_modifier=".cg").to(tl.float32)
    other = tl.load(row + head * STRIDE + _partner(column, A), column < A.size, 0.0, cache_modifier=".cg")
    turned = own * terms[0] + other.to(tl.float32) * terms[1]
    if A.norm == "head":
        turned *= tl.rsqrt(tl.sum(own * own, 1) / A.size + A.eps)[:, None]
    elif A.norm == "all":
        every = tl.arange(0, triton.next_power_of_2(COUNT))[:, None]
        whole = tl.load(row + every * STRIDE + column, (every < COUNT) & (column < A.size), 0.0, cache_modifier=".cg")
        turned *= tl.rsqrt(tl.sum(whole.to(tl.float32) * whole.to(tl.float32)) / (COUNT * A.size) + A.eps)
    return turned


@triton.jit
def load_sink(sinks: tl.tensor, head: tl.tensor) -> tl.tensor:
    """A head's extra score, which has no value, in base 2."""
    if sinks is None:
        return float("-inf")
    else:
        return tl.load(sinks + head).to(tl.float32) * LOG2_E
