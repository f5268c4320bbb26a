"""Up to eight matrices in FP8 or wider times the same few rows.

A program holds its weights in the registers of mma.sync before it waits, so the memory bus works while its predecessor
does. Its warps split K, each into parts of 32 or 64 columns.

Several tokens are the columns of the MMA. A single one is finished here, by every program for itself. Its columns are
then eight parts, so that each lane has other values to finish. The MMA's rows are parts too, `fold` of each row of the
weights, and only the sums in which both sides have the same part count.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibblemoe.kernels.block import Dense, Input
from nibblemoe.kernels.gpu.decode.rows import Prologue, load_row, operands
from nibblemoe.kernels.gpu.gemm.gemv import acc_layout, axes, reduce_split_k
from nibblemoe.kernels.gpu.runtime import pdl
from nibblemoe.kernels.gpu.runtime.launch import Launch
from nibblemoe.kernels.tuning import decode as tuning
from nibblemoe.kernels.tuning.device import Gpu

MOST_MATRICES = 8  # four layers, and the A of an adapter on each


@dataclass(frozen=True)
class Matrix:
    rows: int
    first: int  # program
    block_rows: int  # under one FP8 scale
    block_columns: int


@dataclass(frozen=True)
class Walk:
    """How a warp goes through its share of K."""

    tile: tuning.RowTile
    columns: int
    width: int  # of the MMA

    @property
    def steps(self) -> int:
        return -(-self.columns // (self.tile.warps * self.tile.fold * self.tile.part))

    @property
    def parts(self) -> int:
        return self.steps * self.tile.fold

    @property
    def groups(self) -> int:
        """Of eight parts."""
        return -(-self.parts // 8)


@gluon.constexpr_function
def _operand(index: int, walk: Walk) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(index, acc_layout(walk.tile.warps), walk.tile.vector)


@gluon.constexpr_function
def _fp8_asm(bfloat16: bool) -> str:
    """Four finite codes. Each is extended by its sign and shifted into place, and a factor mends the exponent."""
    kind, shift, mask, factor = ("bf16", 4, 0x87F087F0, 0x7B807B80) if bfloat16 else ("f16", 7, 0xBF80BF80, 0x5C005C00)
    pairs = [
        f"prmt.b32 t, $2, 0, {order}; shl.b32 t, t, {shift}; and.b32 t, t, {mask}; fma.rn.{kind}x2 ${index}, t, f, z;"
        for index, order in enumerate((0x9180, 0xB3A2))
    ]
    return f"{{ .reg .b32 t, f, z; mov.b32 f, {factor}; mov.b32 z, 0; {' '.join(pairs)} }}"


@gluon.jit
def _mma(weights: gl.tensor, x: gl.tensor, acc: gl.tensor) -> gl.tensor:
    if weights.dtype == gl.uint8:
        weights = gl.inline_asm_elementwise(_fp8_asm(x.dtype == gl.bfloat16), "=&r,=&r,r", [weights], x.dtype, True, 4)
    elif weights.dtype != x.dtype:  # as a sum of three terms
        weights = weights.to(gl.float32)
        for _ in gl.static_range(2):
            acc = gl.nvidia.ampere.mma_v2(weights.to(x.dtype), x, acc)
            weights -= weights.to(x.dtype).to(gl.float32)
    return gl.nvidia.ampere.mma_v2(weights.to(x.dtype), x, acc)


@gluon.jit
def _place(warp: gl.tensor, row: gl.tensor, M: gl.constexpr, W: gl.constexpr) -> gl.tuple:
    """For rows of the MMA: the row of the weights, and the column at which its part of the first step starts."""
    own = gl.minimum((gl.program_id(0) - M.first) * W.tile.rows + row // W.tile.fold, M.rows - 1)
    return own, (warp * W.parts + row % W.tile.fold) * W.tile.part


@gluon.jit
def _load_step(matrix: gl.tuple, step: gl.constexpr, M: gl.constexpr, W: gl.constexpr) -> gl.tuple:
    """Its weights, and their scales if those change along K."""
    ACROSS: gl.constexpr = (W.columns + M.block_columns - 1) // M.block_columns
    OFFSET: gl.constexpr = step * W.tile.fold * W.tile.part
    warp, row, column = axes(gl.num_warps(), 16, W.tile.part, _operand(0, W))
    row, first = _place(warp, row, M, W)
    live = None if W.tile.warps * W.parts * W.tile.part == W.columns else first + column < W.columns - OFFSET
    start = matrix[0] + row.to(gl.int64) * W.columns + (first + column)
    weights = gl.load(start + OFFSET, live, None if live is None else 0, eviction_policy="evict_first")
    if matrix[1] is not None and ACROSS > 1:
        sums = axes(gl.num_warps(), 16, 8, acc_layout(gl.num_warps()))
        own, at = _place(sums[0], sums[1], M, W)
        block = gl.minimum((at + OFFSET) // M.block_columns, ACROSS - 1)
        return weights, gl.load(matrix[1] + own // M.block_rows * ACROSS + block)
    else:
        return (weights,)


@gluon.jit
def _columns_of_one(group: gl.constexpr, W: gl.constexpr) -> gl.tensor:
    """[warps, a part, 8]: those of a group, and K or more where the warp has no such part."""
    warp, column, part = axes(gl.num_warps(), W.tile.part, 8, _operand(1, W))
    part += 8 * group
    return (warp * W.parts + part + (part >= W.parts) * W.columns) * W.tile.part + column


@gluon.jit
def _finish_one(given: gl.tuple, gains: gl.tuple, M: gl.constexpr, P: gl.constexpr, W: gl.constexpr) -> gl.tuple:
    rows: gl.tuple = ()
    squares = 0.0
    for group in gl.static_range(gl.constexpr(W.groups)):
        rows += (load_row(given, 0, _columns_of_one(group, W), gl.program_id(0) == 0, P),)
        squares += rows[group] * rows[group]
    norm = gl.rsqrt(gl.sum(squares) / P.size + P.eps) if len(gains) else 1.0
    finished: gl.tuple = ()
    for group in gl.static_range(len(rows)):
        row = rows[group] * norm * (gains[group].to(gl.float32) + P.offset) if len(gains) else rows[group]
        finished += (row.to(given[0].dtype.element_ty),)
        if given[6] is not None and M.first == 0:
            column = _columns_of_one(group, W)
            gl.store(given[6] + column, finished[group], (column < P.size) & (gl.program_id(0) == 0))
    return finished


@gluon.jit
def _multiply(
    matrix: gl.tuple, given: gl.tuple, tokens: gl.tensor,
    M: gl.constexpr, P: gl.constexpr, W: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    WARPS: gl.constexpr = gl.num_warps()
    FOLD: gl.constexpr = W.tile.fold
    WIDTH: gl.constexpr = W.width
    scales, bias, out, gain = matrix[1], matrix[2], matrix[3], given[4]
    loaded: gl.tuple = ()
    for step in gl.static_range(gl.constexpr(min(W.steps, W.tile.held))):
        loaded += (_load_step(matrix, step, M, W),)
    gains: gl.tuple = ()
    for group in gl.static_range(gl.constexpr(0 if gain is None else W.groups)):
        gains += (gl.load(gain + _columns_of_one(group, W), _columns_of_one(group, W) < W.columns, 0.0),)
    sums = axes(WARPS, 16, WIDTH, acc_layout(WARPS))
    row, first = _place(sums[0], sums[1], M, W)
    factor = gl.load(scales + row // M.block_rows) if scales is not None and len(loaded[0]) == 1 else 1.0
    shift = 0.0 if bias is None else gl.load(bias + row).to(gl.float32)
    pdl.wait(PDL)
    one: gl.tuple = _finish_one(given, gains, M, P, W) if tokens is None else ()
    warp, column, lane = axes(WARPS, W.tile.part, WIDTH, _operand(1, W))
    acc = gl.zeros([WARPS, 16, WIDTH], gl.float32, acc_layout(WARPS))
    for step in gl.static_range(gl.constexpr(W.steps)):
        if tokens is None:
            x = gl.where(lane // FOLD == step % (8 // FOLD), one[step * FOLD // 8], gl.zeros_like(one[0]))
        else:
            at = (warp * W.parts + step) * W.tile.part + column
            x = gl.load(given[0] + lane * W.columns + at, (lane < tokens) & (at < W.columns), 0.0)
        if len(loaded[step]) == 1:
            acc = _mma(loaded[step][0], x, acc)
        else:
            acc += _mma(loaded[step][0], x, gl.zeros_like(acc)) * loaded[step][1]
        if step + W.tile.held < W.steps:
            loaded += (_load_step(matrix, step + W.tile.held, M, W),)
    acc = gl.where(sums[1] % FOLD == sums[2] % FOLD, acc * factor, 0.0)
    if bias is not None:
        acc += gl.where((first == 0) & (sums[2] == 0) if tokens is None else first == 0, shift, 0.0)
    _store(out, reduce_split_k(acc), tokens, M, W)


@gluon.jit
def _store(out: gl.tensor, values: gl.tensor, tokens: gl.tensor, M: gl.constexpr, W: gl.constexpr) -> None:
    ROWS: gl.constexpr = W.tile.rows
    first = (gl.program_id(0) - M.first) * ROWS
    if tokens is None:
        totals = gl.sum(values.reshape(ROWS, 128 // ROWS), 1)
        row = first + gl.arange(0, ROWS, totals.type.layout)
        gl.store(out + row, totals, row < M.rows)
    else:
        row = first + gl.arange(0, ROWS, gl.SliceLayout(1, values.type.layout))[:, None]
        token = gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))[None, :]
        gl.store(out + token * M.rows + row, values, (token < tokens) & (row < M.rows))


@gluon.jit
def row_gemv(
    x: gl.tensor, delta: gl.tensor, shared: gl.tensor, shared_gate: gl.tensor, gain: gl.tensor, residual: gl.tensor,
    finished: gl.tensor,
    weights0: gl.tensor, scales0: gl.tensor, bias0: gl.tensor, out0: gl.tensor,
    weights1: gl.tensor, scales1: gl.tensor, bias1: gl.tensor, out1: gl.tensor,
    weights2: gl.tensor, scales2: gl.tensor, bias2: gl.tensor, out2: gl.tensor,
    weights3: gl.tensor, scales3: gl.tensor, bias3: gl.tensor, out3: gl.tensor,
    weights4: gl.tensor, scales4: gl.tensor, bias4: gl.tensor, out4: gl.tensor,
    weights5: gl.tensor, scales5: gl.tensor, bias5: gl.tensor, out5: gl.tensor,
    weights6: gl.tensor, scales6: gl.tensor, bias6: gl.tensor, out6: gl.tensor,
    weights7: gl.tensor, scales7: gl.tensor, bias7: gl.tensor, out7: gl.tensor, tokens: gl.tensor,
    M0: gl.constexpr, M1: gl.constexpr, M2: gl.constexpr, M3: gl.constexpr,
    M4: gl.constexpr, M5: gl.constexpr, M6: gl.constexpr, M7: gl.constexpr,
    P: gl.constexpr, W: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """`tokens` is None if there is one."""
    given, program = (x, delta, shared, shared_gate, gain, residual, finished), gl.program_id(0)
    if M1 is None or program < M1.first:
        _multiply((weights0, scales0, bias0, out0), given, tokens, M0, P, W, PDL)
    elif M2 is None or program < M2.first:
        _multiply((weights1, scales1, bias1, out1), given, tokens, M1, P, W, PDL)
    elif M3 is None or program < M3.first:
        _multiply((weights2, scales2, bias2, out2), given, tokens, M2, P, W, PDL)
    elif M4 is None or program < M4.first:
        _multiply((weights3, scales3, bias3, out3), given, tokens, M3, P, W, PDL)
    elif M5 is None or program < M5.first:
        _multiply((weights4, scales4, bias4, out4), given, tokens, M4, P, W, PDL)
    elif M6 is None or program < M6.first:
        _multiply((weights5, scales5, bias5, out5), given, tokens, M5, P, W, PDL)
    elif M7 is None or program < M7.first:
        _multiply((weights6, scales6, bias6, out6), given, tokens, M6, P, W, PDL)
    else:
        _multiply((weights7, scales7, bias7, out7), given, tokens, M7, P, W, PDL)


def multiply(
    gpu: Gpu, given: Input, residual: torch.Tensor | None, finished: torch.Tensor | None,
    layers: Sequence[tuple[Dense, torch.Tensor]],
) -> Launch:  # fmt: skip
    """Each layer comes with its output. `residual` gets the input's sum, and any `finished` its finished row."""
    tokens, columns = given.x.shape
    assert tokens == 1 or not given.unfinished
    count, itemsize = sum(len(each.weights) for each, _ in layers), max(each.weights.itemsize for each, _ in layers)
    scaled = math.gcd(*(each.block[1] for each, _ in layers if each.scales is not None and each.block[1] < columns))
    tile, programs = tuning.rows(count, columns, tokens, itemsize, scaled, gpu), 0
    matrices, tensors = [], []
    for layer, out in layers:
        matrices.append(Matrix(len(layer.weights), programs, *layer.block))
        tensors += [*layer[:3], out]
        programs += -(-len(layer.weights) // tile.rows)
    absent = [None] * (MOST_MATRICES - len(layers))
    arguments = *operands(given, residual, finished), *tensors, *absent * 4, tokens if tokens > 1 else None
    constants = *matrices, *absent, Prologue.of(given), Walk(tile, columns, 8 if tokens <= 8 else 16)
    unaligned = tuple(f"{name}{index}" for name in ("scales", "bias") for index in range(MOST_MATRICES))
    return Launch(row_gemv, (programs, 1, 1), tile.warps, arguments, constants, unaligned, last=True)
