"""Dequantising a tile of `layouts.records` in registers, exactly, to bfloat16 or float16."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# A code's three magnitude bits, put where a float's exponent meets its mantissa, read as its value times a power of
# two (0.5 as a subnormal, so nothing here may flush). For bfloat16 those are bits 6 to 8, and the four pairs of a word
# are placed so that ten integer operations reach them:
#
#     bit     15 14 13 12   11 10  9    8  7  6    5  4  3    2  1  0
#     pair     2  3  0  1    3  3  3    2  2  2    1  1  1    0  0  0
#             ---signs---   ---------------magnitudes----------------
_TO_BFLOAT16 = """
and.b32 p0, $8, 0x20072007; mul.lo.u32 p0, p0, 68; and.b32 p0, p0, 0x81C081C0;
mul.lo.u32 p1, $8, $10; and.b32 p1, p1, 0x81C081C0;
and.b32 p2, $8, 0x81C081C0;
shr.u32 p3, $8, 3; and.b32 p3, p3, 0x09C009C0; mul.lo.u32 p3, p3, $11; and.b32 p3, p3, 0x81C081C0;
"""
_TO_FLOAT16 = """
and.b32 p0, $8, 0x20072007; mul.lo.u32 p0, p0, 516; and.b32 p0, p0, 0x8E008E00;
and.b32 p1, $8, 0x10381038; mul.lo.u32 p1, p1, 72; and.b32 p1, p1, 0x8E008E00;
and.b32 p2, $8, 0x81C081C0; mul.lo.u32 p2, p2, 9; and.b32 p2, p2, 0x8E008E00;
and.b32 p3, $8, 0x40004000; and.b32 one, $8, 0x0E000E00; mad.lo.u32 p3, p3, 2, one;
"""


@gluon.constexpr_function
def codes_asm(float16: bool, full_range: bool) -> str:
    """Word $8 times scale $9 to eight weights; $10 is 8 and $11 is 17. At full range, codes are made true first."""
    kind = "f16x2" if float16 else "bf16x2"
    lines = ["{ .reg .b32 p<4>, zero, one;", _TO_FLOAT16 if float16 else _TO_BFLOAT16]
    lines.append("mov.b32 zero, 0x80008000; mov.b32 one, 0x7E807E80;")
    for pair in range(4):
        for factor in ["one", "$9"] if full_range else ["$9"]:
            lines.append(f"fma.rn.{kind} p{pair}, p{pair}, {factor}, zero;")
        lines.append(f"mov.b32 {{${2 * pair}, ${2 * pair + 1}}}, p{pair};")
    return "\n".join([*lines, "}"])


@gluon.constexpr_function
def _scale_asm(float16: bool, full_range: bool) -> str:
    """The byte of $1 that selector $2 picks, as a pair of equal 16-bit floats."""
    if full_range:  # E8M0, whose byte 0 is a subnormal
        return "prmt.b32 $0, $1, 0, $2; shl.b32 $0, $0, 7; max.u32 $0, $0, 0x00400040;"
    return "prmt.b32 $0, $1, 0, $2; " + ("shl.b32 $0, $0, 7;" if float16 else "mad.lo.u32 $0, $0, 16, 0x70007000;")


@gluon.jit
def _halves(
    words: gl.tensor, scales: gl.tensor, tile: gl.tensor, FLOAT16: gl.constexpr, SPEC: gl.constexpr
) -> gl.tuple:
    """The bits of each word's eight weights."""
    R: gl.constexpr = words.shape[0]
    selector = gl.zeros_like(scales) + (0x4040 + 0x0202 * tile)
    upper = gl.inline_asm_elementwise(
        _scale_asm(FLOAT16, SPEC.full_range), "=r,r,r", [scales, selector], gl.int32, True, 1
    )
    selector += 0x0101
    lower = gl.inline_asm_elementwise(
        _scale_asm(FLOAT16, SPEC.full_range), "=r,r,r", [scales, selector], gl.int32, True, 1
    )
    scale = gl.join(upper, lower)
    scale = gl.convert_layout(gl.join(scale, scale).reshape(R, 128), words.type.layout, assert_trivial=True)
    one = gl.num_programs(2) if SPEC.spare_shifts else 1
    return gl.inline_asm_elementwise(
        codes_asm(FLOAT16, SPEC.full_range), "=h,=h,=h,=h,=h,=h,=h,=h,r,r,r,r", [words, scale, 8 * one, 17 * one],
        (gl.int16, gl.int16, gl.int16, gl.int16, gl.int16, gl.int16, gl.int16, gl.int16), True, 1,
    )  # fmt: skip


@gluon.jit
def weight_registers(
    words: gl.tensor, scales: gl.tensor, tile: gl.tensor, dtype: gl.constexpr, SPEC: gl.constexpr
) -> gl.tuple:
    """Words [R, 128] of this tile and scale words [R, 32] to each word's four pairs of exact weights."""
    halves = _halves(words, scales, tile, dtype == gl.float16, SPEC)
    pairs: gl.tuple = ()
    for pair in gl.static_range(4):
        both = halves[2 * pair], halves[2 * pair + 1]
        pairs += (gl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", both, gl.int32, True, 1),)
    return pairs


@gluon.jit
def dequantize(
    words: gl.tensor, scales: gl.tensor, tile: gl.tensor, dtype: gl.constexpr, SPEC: gl.constexpr
) -> gl.tensor:
    """The same as [R, g, t, half, 16], within each lane."""
    R: gl.constexpr = words.shape[0]
    FLOAT16: gl.constexpr = dtype == gl.float16 and not SPEC.full_range
    kind: gl.constexpr = gl.float16 if FLOAT16 else gl.bfloat16
    v0, v1, v2, v3, v4, v5, v6, v7 = _halves(words, scales, tile, FLOAT16, SPEC)
    even = gl.join(gl.join(v0, v4), gl.join(v2, v6))
    odd = gl.join(gl.join(v1, v5), gl.join(v3, v7))
    return gl.join(even, odd).reshape(R, 8, 4, 2, 16).to(kind, bitcast=True)
