"""The producer-consumer pipeline of the `wgmma` kernels: a full and an empty barrier for each stage of shared memory.

A state is a stage and its phase. Each stage has 32 bytes here:

    0   a barrier that completes when the copies of all 128 producer threads have landed
    8   a barrier that completes when the 8 consumer warps have finished with them
    16  in an item's first stage, its entry of the tile list, and at 24 its factors

This is PTX because Gluon's own barriers make a warpgroup synchronise twice a step.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibblemoe.kernels.gpu.runtime.primitives import barrier
from nibblemoe.kernels.gpu.runtime.tile_list import unpack_tile

# A whole kilobyte, so that the swizzled buffers after it stay aligned.
_DECLARE = gl.constexpr("{ .shared .align 1024 .b8 barriers[1024]; mov.u32 $0, barriers; }")
_INITIALISE = gl.constexpr("""{
.reg .pred p; setp.ne.u32 p, $2, 0; mov.u32 $0, 0;
@p mbarrier.init.shared::cta.b64 [$1], 128; @p mbarrier.init.shared::cta.b64 [$1 + 8], 8;
}""")
_WAIT = gl.constexpr("""{
.reg .pred p;
again: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2; @!p bra.uni again;
mov.u32 $0, 0;
}""")
_FILL = gl.constexpr("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$1]; mov.u32 $0, 0;")
_RELEASE = gl.constexpr("""{
.reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.shared::cta.b64 _, [$1 + 8]; mov.u32 $0, 0;
}""")


@gluon.constexpr_function
def _announce_asm(factors: int) -> str:
    return f"""{{
    .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0;
    @p cp.async.ca.shared.global [$1 + 16], [$2], 8, $3; @p cp.async.ca.shared.global [$1 + 24], [$4], {4 * factors};
    }}"""


@gluon.jit
def create(STAGES: gl.constexpr) -> gl.tensor:
    barriers = gl.inline_asm_elementwise(_DECLARE, "=r", [], gl.int32, False, 1)
    thread = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    stage = thread % 32 * 4 + thread // 32  # a warp's lanes take turns at this, so the warps share it out
    operands = barriers + 32 * stage, (stage < STAGES).to(gl.int32)
    gl.inline_asm_elementwise(_INITIALISE, "=&r,r,r", operands, gl.int32, False, 1)
    barrier()
    return barriers


@gluon.jit
def advance(state: gl.tuple, STAGES: gl.constexpr) -> gl.tuple:
    stage, phase = state
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def full_barrier(barriers: gl.tensor, state: gl.tuple) -> gl.tensor:
    return barriers + 32 * state[0]


@gluon.jit
def producer_acquire(barriers: gl.tensor, state: gl.tuple) -> None:
    gl.inline_asm_elementwise(_WAIT, "=r,r,r", [barriers + 32 * state[0] + 8, state[1] ^ 1], gl.int32, False, 1)


@gluon.jit
def announce(
    barriers: gl.tensor, state: gl.tuple, entry: gl.tensor, exists: gl.tensor, factors: gl.tensor, COUNT: gl.constexpr
) -> None:
    """Copy a tile's entry, or zeros unless it exists, and its COUNT factors."""
    operands = barriers + 32 * state[0], entry, gl.where(exists, 8, 0), factors
    gl.inline_asm_elementwise(_announce_asm(COUNT), "=&r,r,l,r,l", operands, gl.int32, False, 1)


@gluon.jit
def producer_commit(barriers: gl.tensor, state: gl.tuple) -> None:
    """The stage is full once this thread's copies so far have landed, and those of the others."""
    gl.inline_asm_elementwise(_FILL, "=r,r", [barriers + 32 * state[0]], gl.int32, False, 1)


@gluon.jit
def consumer_wait(barriers: gl.tensor, state: gl.tuple) -> None:
    gl.inline_asm_elementwise(_WAIT, "=r,r,r", [barriers + 32 * state[0], state[1]], gl.int32, False, 1)


@gluon.jit
def announced(barriers: gl.tensor, state: gl.tuple, COUNT: gl.constexpr) -> gl.tuple:
    """The tile, as `read_tile` gives it, and the factors, as `load_factors` does."""
    low, high, first, second = gl.inline_asm_elementwise(
        "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4 + 16];", "=r,=r,=f,=f,r", [barriers + 32 * state[0]],
        (gl.int32, gl.int32, gl.float32, gl.float32), False, 1,
    )  # fmt: skip
    return unpack_tile(low, high), (first, second if COUNT == 2 else first)


@gluon.jit
def consumer_release(barriers: gl.tensor, state: gl.tuple) -> None:
    gl.inline_asm_elementwise(_RELEASE, "=r,r", [barriers + 32 * state[0]], gl.int32, False, 1)
