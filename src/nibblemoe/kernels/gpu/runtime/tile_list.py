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
