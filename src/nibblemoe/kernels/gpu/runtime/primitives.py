"""Small device functions that kernels of several kinds use."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

barrier = getattr(gl, "barrier", None) or gl.thread_barrier


@gluon.jit
def axes(ROWS: gl.constexpr, COLUMNS: gl.constexpr, layout: gl.constexpr) -> gl.tuple:
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    return rows[:, None], gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def opaque(value: gl.tensor) -> gl.tensor:
    """Stops the optimiser from computing what follows from `value` ahead of a loop, in registers that are not free."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], gl.int32, False, 1)


@gluon.jit
def uniform(value: gl.tensor) -> gl.tensor:
    """Tells ptxas that all lanes agree, so that a loop on `value` can keep its state in the uniform registers."""
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [value], gl.int32, False, 1)


@gluon.jit
def exit_warp() -> None:
    """Every role ends so. Returning to Gluon's dispatch loop would keep registers alive that the widest tile needs."""
    gl.inline_asm_elementwise("mov.u32 $0, 0; exit;", "=r", [], gl.int32, False, 1)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def rising(offsets: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """A caller's offsets, which no kernel can refuse: each clamped to [0, rows] and raised to the one before it."""
    return tl.associative_scan(tl.minimum(tl.maximum(offsets, 0), rows).to(tl.int32), 0, _larger)
