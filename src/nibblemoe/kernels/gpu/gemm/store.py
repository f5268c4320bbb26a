"""How the large-batch kernels finish a tile. A warp has a group's 32 rows, and stores them straight from registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibblemoe.kernels.gpu.gemm.common import epilogue
from nibblemoe.kernels.gpu.runtime.primitives import axes


@gluon.jit
def by_warp(acc0: gl.tensor, acc1: gl.tensor) -> gl.tensor:
    """The accumulators [16 warps, pairs] of both tiles as one [32 warps, pairs], in the order of the stored rows."""
    WARPS: gl.constexpr = acc0.shape[0] // 16
    both = gl.join(acc0, acc1).reshape(WARPS, 16, acc0.shape[1], 2)
    return both.permute(0, 3, 1, 2).reshape(32 * WARPS, acc0.shape[1])


@gluon.jit
def pairs_of(acc: gl.tensor) -> gl.tensor:
    return gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))


@gluon.jit
def load_bias(bias: gl.tensor, acc: gl.tensor, expert: gl.tensor, group: gl.tensor, groups: gl.tensor) -> gl.tensor:
    """For the rows of `acc`, from row group `group` on. Those past the end, never stored, get the last group's."""
    row = gl.arange(0, acc.shape[0], gl.SliceLayout(1, acc.type.layout))
    return gl.load(bias + (expert * groups + gl.minimum(group, groups - 1 - row // 32)) * 32 + row)


@gluon.constexpr_function
def _output_layout(pairs: int, each: int, warps: int) -> gl.DistributedLinearLayout:
    """[pairs, 8 each warps]: a lane holds `each` adjacent outputs of a pair."""
    registers = [[0, 1 << bit] for bit in range(each.bit_length() - 1)]
    registers += [[1, 0]] + [[1 << bit, 0] for bit in range(3, pairs.bit_length() - 1)]
    lanes = [[2, 0], [4, 0], [0, each], [0, 2 * each], [0, 4 * each]]
    across = [[0, 8 * each << bit] for bit in range(warps.bit_length() - 1)]
    return gl.DistributedLinearLayout(registers, lanes, across, [], [pairs, 8 * each * warps])


@gluon.jit
def store_tile(
    acc: gl.tensor, factors: gl.tuple, weights: gl.tensor, bias: gl.tensor, target: gl.tuple, START: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:  # fmt: skip
    """`acc` holds a tile's pairs from START on. `weights` are those pairs' and `bias` its rows'; either may be None."""
    out, groups, group, first, pairs = target
    WARPS: gl.constexpr = acc.shape[0] // 32
    BLOCK_N: gl.constexpr = acc.shape[1]
    EACH: gl.constexpr = 4 // SPEC.matrices
    values = epilogue(acc, factors, weights, None, None, SPEC, bias).to(out.dtype.element_ty)
    values = values.reshape(WARPS, EACH, 8, BLOCK_N).permute(3, 0, 2, 1).reshape(BLOCK_N, 8 * EACH * WARPS)
    values = gl.convert_layout(values, _output_layout(BLOCK_N, EACH, WARPS), assert_trivial=True)
    sorted_row, column = axes(BLOCK_N, 8 * EACH * WARPS, _output_layout(BLOCK_N, EACH, WARPS))
    # A row is split into its lane's part and a constant, so that no row or offset needs a register of its own.
    stride, rest = groups * (8 * EACH), START + (sorted_row & -7)
    column += group * (8 * EACH)
    left = gl.where(column < stride, pairs - (sorted_row & 6), 0)
    lane_rows = out + ((first + (sorted_row & 6) * SPEC.row_step) * stride + column)
    gl.store(lane_rows + (rest * SPEC.row_step).to(gl.int64) * stride.to(gl.int64), values, rest < left)
