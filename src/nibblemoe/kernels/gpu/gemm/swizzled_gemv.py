"""A few rows times NVFP4 weights that were never repacked: canonical codes and swizzled scales, into mma.sync.

A program computes rows 32 q + 8 s + g (g < 8, and 2 or 4 values of q) of a tile of 128, whose scales lie side by side.
Its warps share K in steps of 128 columns, of which lane (g, t) loads columns 32 t to 32 t + 31. So the order of a sum
depends on K alone. Both operands meet in an order of columns that needs no exchange between lanes.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibblemoe.formats.swizzle import padded_rows
from nibblemoe.kernels.gpu.gemm.common import mma
from nibblemoe.kernels.gpu.gemm.gemv import acc_layout, axes, reduce_split_k
from nibblemoe.kernels.gpu.quant.swizzle import swizzled_offset
from nibblemoe.kernels.gpu.runtime import pdl
from nibblemoe.kernels.gpu.runtime.launch import Launch, contiguous, run
from nibblemoe.kernels.gpu.runtime.primitives import opaque
from nibblemoe.kernels.tuning.device import Gpu
from nibblemoe.kernels.tuning.linear import swizzled_gemv

# Dequantised values are 2^-7 of the true ones: a code lands 2^-126 too small, and 448 * 2^119 is the most that fits.
_GAIN = gl.constexpr(128.0)

# The two E4M3 bytes of $2 that selector $3 picks, each as a pair of equal bfloat16 values times 2^119. NaN stays NaN.
_SCALES = gl.constexpr("""{
.reg .b32 both, size, nan, factor, zero;
prmt.b32 both, $2, 0, $3; and.b32 size, both, 0x007F007F; and.b32 both, both, 0x00800080;
add.u32 nan, size, 0x00010001; and.b32 nan, nan, 0x00800080; mul.lo.u32 nan, nan, 255;
shl.b32 size, size, 4; mad.lo.u32 both, both, 256, size; or.b32 both, both, nan; mov.b32 zero, 0x80008000;
mov.b32 factor, 0x7B807B80; fma.rn.bf16x2 both, both, factor, zero;
mov.b32 factor, 0x7B007B00; fma.rn.bf16x2 both, both, factor, zero;
prmt.b32 $0, both, 0, 0x1010; prmt.b32 $1, both, 0, 0x3232;
}""")


@gluon.constexpr_function
def _codes_asm() -> str:
    """Word $8 times scale $9, to codes (j, j + 4) as outputs (2 j, 2 j + 1). One multiply places size and sign."""
    lines = ["{ .reg .b32 p<4>, high, zero; mov.b32 zero, 0x80008000; shr.u32 high, $8, 8;"]
    for pair in range(4):
        word, shift = ["$8", "high"][pair // 2], 4 * (pair % 2)
        lines += [
            f"and.b32 p{pair}, {word}, {0x000F000F << shift}; mul.lo.u32 p{pair}, p{pair}, {0x1040 >> shift};",
            f"and.b32 p{pair}, p{pair}, 0x81C081C0; fma.rn.bf16x2 p{pair}, p{pair}, $9, zero;",
        ]
    return "\n".join([*lines, *(f"mov.b32 {{${2 * pair}, ${2 * pair + 1}}}, p{pair};" for pair in range(4)), "}"])


@gluon.constexpr_function
def _lanes(warps: int, each: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 1, each], [1, 8, 4], [warps, 1, 1], [2, 1, 0])


@gluon.jit
def _rows(index: gl.tensor, rows: gl.tuple, WEIGHTS: gl.constexpr) -> gl.tuple:
    """`rows` is the first and how many are left. Gives each index's distance from the first, and whether it exists."""
    row = index // 8 * 32 + index % 8 if WEIGHTS else index
    return row, row < rows[1]


@gluon.jit
def _load_fp4(
    codes: gl.tensor, scales: gl.tensor, rows: gl.tuple, step: gl.tensor,
    R: gl.constexpr, K: gl.constexpr, CFG: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Each warp's steps of R rows: words of codes, words of scales, and which bytes of those are the lane's."""
    WHOLE: gl.constexpr = K % (128 * CFG.split_k * CFG.k_steps) == 0
    warp, index, word = axes(CFG.split_k, R, 16 * CFG.k_steps, _lanes(CFG.split_k, 4))
    row, live = _rows(index, rows, R > 8)
    word += warp * (16 * CFG.k_steps)
    codes += rows[0].to(gl.int64) * (K // 8) + (row * (K // 8) + word)
    live = live if WHOLE else live & (word < K // 8 - 16 * step)
    words = gl.load(codes + 16 * step, live, 0, eviction_policy="evict_first" if R > 8 else "")
    warp, index, lane = axes(CFG.split_k, R, 4 * CFG.k_steps, _lanes(CFG.split_k, 1))
    row, live = _rows(index, rows, R > 8)
    block, left = warp * (8 * CFG.k_steps) + 2 * lane, K // 16 - 8 * step
    scales += swizzled_offset(rows[0], 0, K // 16) // 4 + (row % 32 * 4 + row // 32 + block // 4 * 128)
    found = gl.load(scales + 256 * step, live if WHOLE else live & (block < left), 0)
    second = block % 4 + 1
    if K % 32:  # padding may hold NaN, and byte 4 of a selector is zero
        second = gl.where(block + 1 < left, second, 4)
    return words, found, 0x4040 + block % 4 + (second << 8)


@gluon.jit
def _dequantize(loaded: gl.tuple) -> gl.tensor:
    """To [W, R, steps, t, half, word, j, b]: code j + 4 b of word 2 half + word of the lane's four."""
    words, found, selector = loaded
    first, second = gl.inline_asm_elementwise(_SCALES, "=r,=r,r,r", [found, selector], (gl.int32, gl.int32), True, 1)
    scale = gl.join(first, second)
    scale = gl.convert_layout(gl.join(scale, scale).reshape(words.shape), words.type.layout, assert_trivial=True)
    v0, v1, v2, v3, v4, v5, v6, v7 = gl.inline_asm_elementwise(
        _codes_asm(), "=h,=h,=h,=h,=h,=h,=h,=h,r,r", [words, scale],
        (gl.int16, gl.int16, gl.int16, gl.int16, gl.int16, gl.int16, gl.int16, gl.int16), True, 1,
    )  # fmt: skip
    values = gl.join(gl.join(gl.join(v0, v4), gl.join(v2, v6)), gl.join(gl.join(v1, v5), gl.join(v3, v7)))
    return values.reshape(words.shape[0], words.shape[1], words.shape[2] // 16, 4, 2, 2, 4, 2).to(
        gl.bfloat16, bitcast=True
    )


@gluon.jit
def _load_x(
    x: gl.tensor, x_scales: gl.tensor, rows: gl.tuple, step: gl.tensor, K: gl.constexpr, CFG: gl.constexpr
) -> gl.tuple:
    if x_scales is not None:
        return _load_fp4(x, x_scales, rows, step, 8, K, CFG)
    else:
        warp, index, column = axes(CFG.split_k, 8, 128 * CFG.k_steps, _lanes(CFG.split_k, 32))
        row, live = _rows(index, rows, False)
        column += warp * (128 * CFG.k_steps)
        live = live if K % (128 * CFG.split_k * CFG.k_steps) == 0 else live & (column < K - 128 * step)
        return (gl.load(x + rows[0].to(gl.int64) * K + (row * K + column) + 128 * step, live, 0.0),)


@gluon.jit
def _operand(values: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    W: gl.constexpr = gl.num_warps()
    values = values.permute(0, 1, 2, 4, 3, 5, 6, 7).reshape(W, values.shape[1], 128 * values.shape[2])
    if INDEX == 1:
        values = values.permute(0, 2, 1)
    return gl.convert_layout(values, gl.DotOperandLayout(INDEX, acc_layout(W), 16), assert_trivial=True)


@gluon.jit
def _multiply(weights: gl.tuple, x: gl.tuple, acc: gl.tensor, positive: gl.tensor) -> gl.tensor:
    """Behind a branch that is always taken. Else ptxas, to save registers, delays the loads before it into it."""
    if opaque(positive) > 0:
        if len(x) == 1:
            columns = (
                x[0].reshape(x[0].shape[0], 8, x[0].shape[2] // 128, 4, 2, 2, 2, 4).permute(0, 1, 2, 3, 4, 5, 7, 6)
            )
        else:
            columns = _dequantize(x)
        acc = mma(_operand(_dequantize(weights), 0), _operand(columns, 1), acc)
    return acc


@gluon.jit
def swizzled_gemv_kernel(
    x: gl.tensor, x_scales: gl.tensor, codes: gl.tensor, scales: gl.tensor, alphas: gl.tensor, ids: gl.tensor,
    out: gl.tensor, alpha: gl.tensor, alpha_stride: gl.tensor, code_stride: gl.tensor, scale_stride: gl.tensor,
    tokens: gl.tensor, experts: gl.tensor,
    N: gl.constexpr, K: gl.constexpr, UNIT: gl.constexpr, CFG: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """A grid of tokens by rows by slots; without `ids`, a program takes eight tokens.

    Experts' strides are in UNITs of 32-bit words. The next steps load while these are multiplied.
    """
    R: gl.constexpr = 16 * CFG.m_tiles
    STRIDE: gl.constexpr = CFG.split_k * CFG.k_steps
    first = gl.program_id(1) // 4 * (4 * R) + gl.program_id(1) % 4 * 8
    rows = first, 128 if N % 128 == 0 else N - first
    pdl.wait(PDL)
    if ids is None:
        place = 8 * gl.program_id(0)
        expert, live, x_rows = gl.to_tensor(0).to(gl.int64), True, (place, tokens - place)
    else:
        place = gl.program_id(0) * gl.num_programs(2) + gl.program_id(2)
        expert = gl.load(ids + place).to(gl.int64)
        live, x_rows = (expert >= 0) & (expert < experts), (gl.program_id(0), 1)
    columns = _load_x(x, x_scales, x_rows, 0, K, CFG)
    acc = gl.zeros([gl.num_warps(), R, 8], gl.float32, acc_layout(CFG.split_k))
    if live:
        codes += expert * code_stride * UNIT
        scales += expert * scale_stride * UNIT
        weights = _load_fp4(codes, scales, rows, 0, R, K, CFG)
        if alphas is not None:
            alpha = gl.load(alphas + expert * alpha_stride)
        for step in range(STRIDE, (K + 127) // 128, STRIDE):
            following = _load_fp4(codes, scales, rows, step, R, K, CFG), _load_x(x, x_scales, x_rows, step, K, CFG)
            acc = _multiply(weights, columns, acc, experts)
            weights, columns = following
        acc = _multiply(weights, columns, acc, experts)
    values = reduce_split_k(acc) * (_GAIN if x_scales is None else _GAIN * _GAIN)
    row, exists = _rows(gl.arange(0, R, gl.SliceLayout(1, values.type.layout))[:, None], rows, True)
    token = gl.arange(0, 8, gl.SliceLayout(0, values.type.layout))[None, :]
    out += (place + token).to(gl.int64) * N + (first + row)
    gl.store(out, values * gl.where(live, alpha, 0.0), exists & (token < x_rows[1]))


def gemv(
    x: torch.Tensor, x_scales: torch.Tensor | None, codes: torch.Tensor, scales: torch.Tensor,
    alphas: torch.Tensor | None, number: float, ids: torch.Tensor | None, out: torch.Tensor,
) -> None:  # fmt: skip
    alpha = number if alphas is None else alphas.reshape(-1)
    if ids is None:
        codes, scales = codes[None], scales[None]
    rows = (contiguous(x), None) if x_scales is None else (_words(contiguous(x)), _words(contiguous(x_scales)))
    target = out if out.is_contiguous() else out.new_empty(out.shape)
    run(gemv_launches, *rows, _words(codes), _words(scales), alpha, None if ids is None else ids.contiguous(), target)
    if target is not out:
        out.copy_(target)


def _words(stack: torch.Tensor) -> torch.Tensor:
    """Bytes as int32. Only the first axis may have a stride of its own, and anything else is copied."""
    if not stack.is_contiguous() and (stack.stride(0) % 4 or not stack[0].is_contiguous()):
        stack = contiguous(stack)
    return (contiguous(stack) if stack.data_ptr() % 4 else stack).view(torch.int32)


def gemv_launches(
    gpu: Gpu, x: torch.Tensor, x_scales: torch.Tensor | None, codes: torch.Tensor, scales: torch.Tensor,
    alpha: torch.Tensor | float, ids: torch.Tensor | None, out: torch.Tensor,
) -> list[Launch]:  # fmt: skip
    """Codes and scales are int32, and contiguous within an expert. x is aligned, and the rest is contiguous."""
    (experts, rows, words), tokens = codes.shape, len(x)
    strides = (codes.stride(0), scales.stride(0)) if experts > 1 else (0, 0)
    unit = 4 if codes.data_ptr() % 16 == 0 and strides[0] % 4 == strides[1] % 4 == 0 else 1
    alphas = alpha if isinstance(alpha, torch.Tensor) else None
    factor = (alpha, 0) if alphas is None else (0.0, alphas.stride(0) if alphas.numel() > 1 else 0)
    sizes = strides[0] // unit, strides[1] // unit, tokens, experts
    config = swizzled_gemv(8 * words)
    across = padded_rows(rows) // (16 * config.m_tiles)
    launch = Launch(
        swizzled_gemv_kernel,
        (-(-tokens // 8), across, 1) if ids is None else (tokens, across, ids.shape[1]),
        config.split_k,
        (x, x_scales, codes, scales, alphas, ids, out, *factor, *sizes),
        (rows, 8 * words, unit, config),
        unaligned=("x_scales", "scales", "alphas", "out", *(() if unit == 4 else ("codes",))),
        last=True,
    )
    return [launch]
