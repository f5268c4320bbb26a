"""The work of a grouped GEMM: an int64 for each tile, first row << 32 | expert << 16 | pairs, and zeros after them."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def read_tile(tiles: gl.tensor, index: gl.tensor, capacity: gl.tensor) -> gl.tuple:
    """The expert, the first row and the number of pairs, which is 0 after the last tile."""
    entry = gl.load(tiles + index, index < capacity, 0, cache_modifier=".cg")
    return unpack_tile(entry.to(gl.int32), (entry >> 32).to(gl.int32))


@triton.jit
def unpack_tile(low: tl.tensor, high: tl.tensor) -> tl.tuple:
    return low >> 16, high, low & 0xFFFF


def bins_for(experts: int) -> int:
    return max(128, 1 << experts.bit_length())


def tile_count(rows: int, experts: int, width: int) -> int:
    """The most that `own_tile` can give."""
    return min(rows, experts + 1 + rows // width)


@triton.jit
def own_tile(
    offsets: tl.tensor, index: tl.tensor, experts: tl.tensor, rows: tl.tensor, BINS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """As `read_tile`, without a list, from the offsets of `sort_by_expert`. The rows of no expert are expert E's."""
    expert = tl.arange(0, BINS)
    starts = tl.load(offsets + expert, expert <= experts, rows)
    sizes = tl.load(offsets + expert + 1, expert < experts, rows) - starts
    after = tl.cumsum(tl.cdiv(sizes, WIDTH), 0)
    own = tl.sum((after <= index).to(tl.int32), 0)
    done = (index - after + tl.cdiv(sizes, WIDTH)) * WIDTH
    first = tl.sum(tl.where(expert == own, starts + done, 0), 0)
    return own, first, tl.sum(tl.where(expert == own, tl.minimum(sizes - done, WIDTH), 0), 0)
