"""The stages of the wgmma kernel in shared memory. Each has one step of a tile's tokens, and then of eight records.

This is PTX, on memory that the launch adds to Gluon's own, because wgmma needs addresses and Gluon does not give them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibblemoe.kernels.gpu.gemm.common import GemmSpec
from nibblemoe.kernels.gpu.gemm.warpgroup import REGISTERS
from nibblemoe.kernels.gpu.runtime.primitives import axes, uniform
from nibblemoe.kernels.tuning.plans import Wgmma

_ALIGNMENT = gl.constexpr(1024)  # of the swizzle's pattern
_EVICT_FIRST = gl.constexpr(0x12F0 << 48)  # what `createpolicy.fractional.L2::evict_first` gives
_THREADS = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
_END = gl.constexpr("""{
.reg .b32 size; mov.u32 size, %dynamic_smem_size; mov.u32 $0, global_smem; add.u32 $0, $0, size;
}""")
_READ_CODES = gl.constexpr("""
ld.volatile.shared.v4.b32 {$0, $1, $2, $3}, [$8]; ld.volatile.shared.v4.b32 {$4, $5, $6, $7}, [$8 + 512];
""")
_READ_SCALES = gl.constexpr("ld.volatile.shared.b32 $0, [$1 + 1024];")


@gluon.constexpr_function
def stage_bytes(spec: GemmSpec, plan: Wgmma) -> int:
    return plan.tile_bytes + 32 * spec.record + _ALIGNMENT.value - 1 & -_ALIGNMENT.value


def shared_bytes(spec: GemmSpec, plan: Wgmma) -> int:
    return plan.stages * stage_bytes(spec, plan) + _ALIGNMENT.value


@gluon.jit
def locate(SPEC: gl.constexpr, PLAN: gl.constexpr) -> gl.tensor:
    """The address of the first stage."""
    end = gl.inline_asm_elementwise(_END, "=r", [], gl.int32, False, 1)
    return end - PLAN.stages * stage_bytes(SPEC, PLAN) & -_ALIGNMENT


@gluon.jit
def token_pieces(PLAN: gl.constexpr) -> gl.tuple:
    """A producer copies 16 bytes a thread: the row and the first column of those, and their offset in a stage."""
    ACROSS: gl.constexpr = PLAN.token_bytes // 16
    thread = gl.arange(0, 128, _THREADS)
    return thread // ACROSS, thread % ACROSS * (64 // ACROSS), 16 * (thread ^ thread // 8 % ACROSS)


@gluon.constexpr_function
def _copy_tokens_asm(row: int, plan: Wgmma) -> str:
    return f"""{{
    .reg .pred p; setp.gt.s32 p, $3, {row}; mov.u32 $0, 0;
    @p cp.async.cg.shared.global [$1 + {row * plan.token_bytes}], [$2], 16;
    }}"""


@gluon.jit
def copy_tokens(target: gl.tensor, source: gl.tensor, left: gl.tensor, ROW: gl.constexpr, PLAN: gl.constexpr) -> None:
    """To ROW rows after `target`, if `left` exceeds ROW. What other rows hold reaches only sums that are not stored."""
    gl.inline_asm_elementwise(_copy_tokens_asm(ROW, PLAN), "=&r,r,l,r", [target, source, left], gl.int32, False, 1)


@gluon.jit
def own_warp() -> gl.tensor:
    return uniform(gl.arange(0, 128, _THREADS) // 32)


@gluon.constexpr_function
def _copy_records_asm(spec: GemmSpec, plan: Wgmma) -> str:
    size, copy = 4 * spec.record, "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    hint, policy = (".L2::cache_hint", f", {_EVICT_FIRST.value}") if plan.streams else ("", "")
    return f"""{{
    .reg .pred p; elect.sync _|p, -1; mov.u32 $0, 0;
    @p mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [$4], {2 * size};
    @p {copy}{hint} [$1 + {plan.tile_bytes}], [$2], {size}, [$4]{policy};
    @p {copy}{hint} [$1 + {plan.tile_bytes + 4 * size}], [$3], {size}, [$4]{policy};
    }}"""


@gluon.jit
def copy_records(
    stage: gl.tensor, warp: gl.tensor, sources: gl.tuple, full: gl.tensor, SPEC: gl.constexpr, PLAN: gl.constexpr
) -> None:
    """Warp w copies records w and w + 4. The barrier `full` then waits for those bytes too."""
    operands = stage + warp * (4 * SPEC.record), sources[0], sources[1], full
    gl.inline_asm_elementwise(_copy_records_asm(SPEC, PLAN), "=&r,r,l,l,r", operands, gl.int32, False, 1)


@gluon.jit
def load_records(stage: gl.tensor, SPEC: gl.constexpr, PLAN: gl.constexpr) -> gl.tuple:
    """Each consumer warp's two tiles of words [8, 128], and its scale words [8, 32]."""
    warp, word = axes(8, 128, REGISTERS)
    words = stage + PLAN.tile_bytes + 4 * (warp * SPEC.record + word)
    first, second = gl.inline_asm_elementwise(
        _READ_CODES, "=r,=r,=r,=r,=r,=r,=r,=r,r,r,r,r", [words], (gl.int32, gl.int32), False, 4
    )
    warp, lane = axes(8, 32, gl.BlockedLayout([1, 1], [1, 32], [8, 1], [1, 0]))
    scales = stage + PLAN.tile_bytes + 4 * (warp * SPEC.record + lane // SPEC.lanes_per_scale)
    return first, second, gl.inline_asm_elementwise(_READ_SCALES, "=r,r", [scales], gl.int32, False, 1)
