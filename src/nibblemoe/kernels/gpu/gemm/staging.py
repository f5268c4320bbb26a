"""Weights and tokens on their way through Gluon's shared memory, for four warps. Warp w takes record w of a step."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from nibblemoe.kernels.gpu.gemm.common import CODE_WORDS
from nibblemoe.kernels.gpu.gemm.dequant import dequantize
from nibblemoe.kernels.gpu.gemm.dequant_fp8 import dequantize_fp8
from nibblemoe.kernels.gpu.runtime.primitives import axes

copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_WORDS = gl.constexpr(gl.BlockedLayout([1, 4], [1, 32], [4, 1], [1, 0]))


@gluon.constexpr_function
def token_copy_layout(dtype: gl.dtype) -> gl.BlockedLayout:
    """Rows of 64 columns, 16 bytes to a lane."""
    each = 128 // dtype.primitive_bitwidth
    return gl.BlockedLayout([1, each], [each // 2, 64 // each], [4, 1], [1, 0])


@gluon.constexpr_function
def token_shared_layout(dtype: gl.dtype) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(8 * dtype.primitive_bitwidth, dtype.primitive_bitwidth)


@gluon.constexpr_function
def operand_layout(index: int, acc: gl.NVMMADistributedLayout, dtype: gl.dtype) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(index, acc, 32 // dtype.primitive_bitwidth)


@gluon.jit
def allocate_records(STAGES: gl.constexpr, GROUPS: gl.constexpr, SPEC: gl.constexpr) -> gl.tuple:
    return (
        gl.allocate_shared_memory(gl.int32, [STAGES, GROUPS, CODE_WORDS], PLAIN),
        gl.allocate_shared_memory(gl.int32, [STAGES, GROUPS, 32 // SPEC.lanes_per_scale], PLAIN),
    )


@gluon.constexpr_function
def _scale_copy_layout(groups: int, words: int) -> gl.BlockedLayout:
    each = max(1, groups * words // 128)
    return gl.BlockedLayout([1, each], [32 * each // words, words // each], [4, 1], [1, 0])


@gluon.jit
def locate_records(
    weights: gl.tensor, expert: gl.tensor, first: gl.tensor, groups: gl.tensor, steps: gl.tensor,
    GROUPS: gl.constexpr, SPEC: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Where row groups `first` and on start. The last group of a matrix stands in for those after it."""
    WORDS: gl.constexpr = 32 // SPEC.lanes_per_scale
    group, word = axes(GROUPS, CODE_WORDS, _WORDS)
    scale_group, scale = axes(GROUPS, WORDS, _scale_copy_layout(GROUPS, WORDS))
    base = weights + (expert * groups + first).to(gl.int64) * steps * SPEC.record
    codes = base + gl.minimum(group, groups - 1 - first) * steps * SPEC.record + word
    return codes, base + gl.minimum(scale_group, groups - 1 - first) * steps * SPEC.record + CODE_WORDS + scale


@gluon.jit
def copy_records(buffers: gl.tuple, stage: gl.tensor, located: gl.tuple, step: gl.tensor, SPEC: gl.constexpr) -> None:
    copy_async(buffers[0].index(stage), located[0] + step.to(gl.int64) * SPEC.record)
    copy_async(buffers[1].index(stage), located[1] + step.to(gl.int64) * SPEC.record)


@gluon.jit
def load_records(
    codes: gl.shared_memory_descriptor, scales: gl.shared_memory_descriptor, SPEC: gl.constexpr
) -> gl.tuple:
    """Four records in shared memory to each warp's two tiles of words, and its scale words."""
    first, second = gl.split(codes.load(_WORDS).reshape(4, 2, 128).permute(0, 2, 1))
    SHARE: gl.constexpr = SPEC.lanes_per_scale
    lanes: gl.constexpr = gl.BlockedLayout([1, 1, 1], [1, 32 // SHARE, SHARE], [4, 1, 1], [2, 1, 0])
    words = scales.load(gl.SliceLayout(2, lanes))[:, :, None]
    return first, second, words.broadcast_to(4, 32 // SHARE, SHARE).reshape(4, 32)


@gluon.jit
def operand(
    records: gl.tuple,
    table: gl.tensor,
    TILE: gl.constexpr,
    dtype: gl.constexpr,
    layout: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tensor:
    """One tile of each warp as the A operand [64, 64] of a GEMM whose accumulators have `layout`."""
    if dtype == gl.float8e4nv:
        a = dequantize_fp8(records[TILE], records[2], table, TILE)
    else:
        a = dequantize(records[TILE], records[2], TILE, dtype, SPEC).reshape(4, 8, 4, 2, 8, 2)
    if SPEC.natural:
        a = a.permute(0, 3, 1, 2, 4, 5).reshape(64, 64)
        return gl.convert_layout(a, gl.DotOperandLayout(0, layout, 16), assert_trivial=True)
    else:
        a = a.permute(0, 3, 1, 4, 2, 5).reshape(64, 64)
        return gl.convert_layout(a, operand_layout(0, layout, dtype), assert_trivial=True)
