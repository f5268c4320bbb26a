"""w4a8: weights dequantised straight to FP8, at `quant.fp8.GAIN` times their 16-bit values.

FP8 tensor cores take column 16 t + 4 r + 2 i + b of a record from position 16 r + 4 t + 2 b + i of a row.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# For each scale byte, a block's eight magnitudes times that scale, rounded to E4M3, are 8 bytes of a table in shared
# memory. The constants are the magnitudes times 2^-10 in float16. Gluon's own shared memory cannot be gathered from.
_DECLARE_TABLE = gl.constexpr("{ .shared .align 1024 .b8 table[2048]; mov.u32 $0, table; }")
_FILL_TABLE = gl.constexpr("""{
.reg .b32 scale, pair;
.reg .b16 e<4>;
mul.lo.u32 scale, $2, 0x00800080;
mov.b32 pair, 0x10000000; mul.f16x2 pair, pair, scale; cvt.rn.satfinite.e4m3x2.f16x2 e0, pair;
mov.b32 pair, 0x16001400; mul.f16x2 pair, pair, scale; cvt.rn.satfinite.e4m3x2.f16x2 e1, pair;
mov.b32 pair, 0x1A001800; mul.f16x2 pair, pair, scale; cvt.rn.satfinite.e4m3x2.f16x2 e2, pair;
mov.b32 pair, 0x1E001C00; mul.f16x2 pair, pair, scale; cvt.rn.satfinite.e4m3x2.f16x2 e3, pair;
mad.lo.u32 $0, $2, 8, $1; st.shared.v4.b16 [$0], {e0, e1, e2, e3};
}""")
_READ_TABLE = gl.constexpr("""{
.reg .b32 entry;
prmt.b32 entry, $2, 0, $3; mad.lo.u32 entry, entry, 8, $4; ld.shared.v2.b32 {$0, $1}, [entry];
}""")

# Spread a word's 3-bit magnitudes into nibbles, look them up with prmt, and put the signs back. $5 is 2.
_LOOK_UP = gl.constexpr("""{
.reg .b32 by1, by2, by3, sixes, index, first, second, signs;
mul.lo.u32 by1, $2, $5; mul.lo.u32 by2, by1, $5; mul.lo.u32 by3, by2, $5;
prmt.b32 sixes, $2, by2, 0x7520;
mul.lo.u32 index, sixes, $5; lop3.b32 index, sixes, index, 0x07070707, 0xE4; and.b32 index, index, 0x77777777;
prmt.b32 first, $3, $4, index;
shr.u32 index, index, 16;
prmt.b32 second, $3, $4, index;
prmt.b32 signs, by2, by3, 0x7351; lop3.b32 first, first, signs, 0x80808080, 0xF8;
prmt.b32 signs, $2, by1, 0x7351; lop3.b32 $1, second, signs, 0x80808080, 0xF8;
mov.b32 $0, first;
}""")


@gluon.jit
def _for_each_word(upper: gl.tensor, lower: gl.tensor, words: gl.tensor) -> gl.tensor:
    both = gl.join(upper, lower)
    return gl.convert_layout(gl.join(both, both).reshape(words.shape), words.type.layout, assert_trivial=True)


@gluon.jit
def make_table(dtype: gl.constexpr) -> gl.tensor:
    """The address of the filled table if the operands are FP8, else 0. It is ready after the next barrier."""
    if dtype == gl.float8e4nv:
        table = gl.inline_asm_elementwise(_DECLARE_TABLE, "=r", [], gl.int32, False, 1)
        byte = gl.arange(0, 256, gl.BlockedLayout([1], [32], [4], [0]))
        gl.inline_asm_elementwise(_FILL_TABLE, "=&r,r,r", [table, byte], gl.int32, False, 1)
        return table
    else:
        return gl.to_tensor(0)


@gluon.jit
def fp8_registers(words: gl.tensor, scales: gl.tensor, table: gl.tensor, TILE: gl.constexpr) -> gl.tuple:
    """Words [4, 128] of this tile and scale words [4, 32] to each word's first four weights, and its last four."""
    selector = gl.zeros_like(scales) + (0x4440 + 2 * TILE)
    upper = gl.inline_asm_elementwise(
        _READ_TABLE, "=r,=r,r,r,r", [scales, selector, table], (gl.int32, gl.int32), True, 1
    )
    selector += 1
    lower = gl.inline_asm_elementwise(
        _READ_TABLE, "=r,=r,r,r,r", [scales, selector, table], (gl.int32, gl.int32), True, 1
    )
    two = 2 * gl.num_programs(2)  # unknown to ptxas, which would make shifts of it and crowd the integer pipe
    operands = words, _for_each_word(upper[0], lower[0], words), _for_each_word(upper[1], lower[1], words), two
    return gl.inline_asm_elementwise(_LOOK_UP, "=r,=r,r,r,r,r", operands, (gl.int32, gl.int32), True, 1)


@gluon.jit
def dequantize_fp8(words: gl.tensor, scales: gl.tensor, table: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    """The same as weights [4, g, t, half, r, 4], within each lane."""
    first, second = fp8_registers(words, scales, table, TILE)
    fours = gl.join(first, second)
    fours = gl.join(gl.join(fours, fours), gl.join(fours, fours)).reshape(4, 1024)
    fours = gl.convert_layout(fours, gl.BlockedLayout([1, 32], [1, 32], [4, 1], [1, 0]), assert_trivial=True)
    weights = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [fours], gl.int8, True, 4)
    return weights.to(gl.float8e4nv, bitcast=True).reshape(4, 8, 4, 2, 4, 4)
