"""What the large-batch kernels share: weights and tokens pass through shared memory, and four warps compute 128 rows.

Warp w takes record w of each step, so it holds two tiles of sums, and writes its results straight from registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from nibblemoe.kernels.gpu.gemm.common import CODE_WORDS, finish
from nibblemoe.kernels.gpu.gemm.dequant import decode
from nibblemoe.kernels.gpu.gemm.dequant_fp8 import decode_fp8
from nibblemoe.kernels.gpu.runtime.primitives import axes, opaque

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
def operand_layout(index: int, sums: gl.NVMMADistributedLayout, dtype: gl.dtype) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(index, sums, 32 // dtype.primitive_bitwidth)


@gluon.jit
def allocate_records(STAGES: gl.constexpr, GROUPS: gl.constexpr, P: gl.constexpr) -> gl.tuple:
    return (
        gl.allocate_shared_memory(gl.int32, [STAGES, GROUPS, CODE_WORDS], PLAIN),
        gl.allocate_shared_memory(gl.int32, [STAGES, GROUPS, 32 // P.lanes_per_scale], PLAIN),
    )


@gluon.constexpr_function
def _scale_copy_layout(groups: int, words: int) -> gl.BlockedLayout:
    each = max(1, groups * words // 128)
    return gl.BlockedLayout([1, each], [32 * each // words, words // each], [4, 1], [1, 0])


@gluon.jit
def locate_records(
    weights: gl.tensor, expert: gl.tensor, first: gl.tensor, groups: gl.tensor, steps: gl.tensor,
    GROUPS: gl.constexpr, P: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Where row groups `first` and on start. The last group of a matrix stands in for those after it."""
    WORDS: gl.constexpr = 32 // P.lanes_per_scale
    group, word = axes(GROUPS, CODE_WORDS, _WORDS)
    scale_group, scale = axes(GROUPS, WORDS, _scale_copy_layout(GROUPS, WORDS))
    base = weights + (expert * groups + first).to(gl.int64) * steps * P.record
    codes = base + gl.minimum(group, groups - 1 - first) * steps * P.record + word
    return codes, base + gl.minimum(scale_group, groups - 1 - first) * steps * P.record + CODE_WORDS + scale


@gluon.jit
def copy_records(buffers: gl.tuple, stage: gl.tensor, located: gl.tuple, step: gl.tensor, P: gl.constexpr) -> None:
    copy_async(buffers[0].index(stage), located[0] + step.to(gl.int64) * P.record)
    copy_async(buffers[1].index(stage), located[1] + step.to(gl.int64) * P.record)


@gluon.jit
def load_records(codes: gl.shared_memory_descriptor, scales: gl.shared_memory_descriptor, P: gl.constexpr) -> gl.tuple:
    """Four records in shared memory to each warp's two tiles of words, and its scale words."""
    first, second = gl.split(codes.load(_WORDS).reshape(4, 2, 128).permute(0, 2, 1))
    SHARE: gl.constexpr = P.lanes_per_scale
    lanes: gl.constexpr = gl.BlockedLayout([1, 1, 1], [1, 32 // SHARE, SHARE], [4, 1, 1], [2, 1, 0])
    words = scales.load(gl.SliceLayout(2, lanes))[:, :, None]
    return first, second, words.broadcast_to(4, 32 // SHARE, SHARE).reshape(4, 32)


@gluon.jit
def operand(
    records: gl.tuple, table: gl.tensor, TILE: gl.constexpr, dtype: gl.constexpr, layout: gl.constexpr, P: gl.constexpr
) -> gl.tensor:
    """One tile of each warp as the A operand [64, 64] of a product whose sums have `layout`."""
    if dtype == gl.float8e4nv:
        a = decode_fp8(records[TILE], records[2], table, TILE)
    else:
        a = decode(records[TILE], records[2], TILE, dtype, P).reshape(4, 8, 4, 2, 8, 2)
    a = a.permute(0, 3, 1, 4, 2, 5).reshape(64, 64)
    return gl.convert_layout(a, operand_layout(0, layout, dtype), assert_trivial=True)


@gluon.constexpr_function
def _output_layout(pairs: int, each: int) -> gl.DistributedLinearLayout:
    """[pairs, 32 each]: a lane holds `each` adjacent outputs of a pair."""
    registers = [[0, 1 << bit] for bit in range(each.bit_length() - 1)]
    registers += [[1, 0]] + [[1 << bit, 0] for bit in range(3, pairs.bit_length() - 1)]
    lanes = [[2, 0], [4, 0], [0, each], [0, 2 * each], [0, 4 * each]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 8 * each], [0, 16 * each]], [], [pairs, 32 * each])


@gluon.jit
def store_sums(
    sums0: gl.tensor, sums1: gl.tensor, target: gl.tuple, factors: gl.tuple, expert: gl.tensor, group: gl.tensor,
    first: gl.tensor, pairs: gl.tensor, P: gl.constexpr,
) -> None:  # fmt: skip
    """Finish the sums [64, width] of both tiles of row groups `group` and on, for `pairs` places from `first`."""
    out, bias, input_weights, groups = target
    WIDTH: gl.constexpr = sums0.shape[1]
    EACH: gl.constexpr = 4 // P.matrices
    sums = gl.join(sums0, sums1).reshape(4, 16, WIDTH, 2).permute(0, 3, 1, 2).reshape(128, WIDTH)
    pair = gl.arange(0, WIDTH, gl.SliceLayout(0, sums.type.layout))
    if input_weights is None:
        weight = None
    else:
        weight = gl.load(input_weights + (first + (pair & 6)) + (pair & -7), (pair & -7) < pairs - (pair & 6), 0.0)
    warp = gl.arange(0, 128, gl.SliceLayout(1, sums.type.layout)) // 32
    first_row = (expert * groups + gl.minimum(group, groups - 1 - warp)) * 32  # rows past the end are not stored
    values = finish(sums, factors, weight, bias, first_row, P).to(out.dtype.element_ty)
    values = values.reshape(4, EACH, 8, WIDTH).permute(3, 0, 2, 1).reshape(WIDTH, 32 * EACH)
    values = gl.convert_layout(values, _output_layout(WIDTH, EACH), assert_trivial=True)
    place, column = axes(WIDTH, 32 * EACH, _output_layout(WIDTH, EACH))
    # A place is split into its lane's part and a constant, so that no place or offset needs a register of its own.
    stride = opaque(groups) * (8 * EACH)
    column += group * (8 * EACH)
    left = gl.where(column < stride, pairs - (place & 6), 0)
    lane_rows = out + ((first + (place & 6)) * stride + column)
    gl.store(lane_rows + (place & -7).to(gl.int64) * stride.to(gl.int64), values, (place & -7) < left)
