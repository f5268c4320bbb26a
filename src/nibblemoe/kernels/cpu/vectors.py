"""Vector arithmetic as LLVM instructions: codes and scale bytes to float32, and multiply-adds.

Only `code_values`, `code_pairs` and `dot_add` name a processor's instructions. LLVM translates the rest for any other.
"""

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from nibblemoe.formats import NVFP4, Format
from nibblemoe.formats.spec import MAGNITUDES
from nibblemoe.kernels.cpu.instructions import InstructionSet

BYTE, INT, LONG, FLOAT = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
SIGN, EXPONENT = 1 << 31, 0xFF << 23
_CODE_VALUES = [*MAGNITUDES, *(-value for value in MAGNITUDES)]


class Vectors:
    """Each method adds instructions to `builder`, and returns the vector that they compute."""

    def __init__(self, builder: ir.IRBuilder, instructions: InstructionSet):
        self.builder = builder
        self.name, self.lanes = instructions.name, instructions.lanes
        self.bytes, self.ints, self.floats = (ir.VectorType(kind, self.lanes) for kind in (BYTE, INT, FLOAT))

    def at(self, base: ir.Value, offset: ir.Value | int) -> ir.Value:
        return self.builder.gep(base, [LONG(offset) if isinstance(offset, int) else offset])

    def load(self, kind: ir.Type, base: ir.Value, offset: ir.Value | int) -> ir.Value:
        return self.builder.load(self.builder.bitcast(self.at(base, offset), kind.as_pointer()), align=1)

    def store(self, value: ir.Value, base: ir.Value, offset: ir.Value | int) -> None:
        self.builder.store(value, self.builder.bitcast(self.at(base, offset), value.type.as_pointer()), align=1)

    def prefetch(self, base: ir.Value, offset: ir.Value | int) -> None:
        """Into the second-level cache. It is only a hint, which no address can make fail."""
        self._call("llvm.prefetch.p0", ir.VoidType(), self.at(base, offset), INT(0), INT(2), INT(1))

    def spread(self, value: ir.Value) -> ir.Value:
        vector = self.builder.insert_element(ir.VectorType(value.type, self.lanes)(ir.Undefined), value, INT(0))
        return self.builder.shuffle_vector(vector, vector, self.ints(0))

    def multiply_add(self, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
        return self._call(f"llvm.fmuladd.v{self.lanes}f32", self.floats, a, b, total)

    def dot_add(self, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
        """Two multiply-adds of bfloat16 values into float32: the lanes' high halves, and then their low halves."""
        return self._call("llvm.x86.avx512bf16.dpbf16ps.512", self.floats, total, self.bits(a), self.bits(b))

    def join_bfloat16(self, high: ir.Value, low: ir.Value) -> ir.Value:
        """Of float32 values that bfloat16 holds exactly."""
        return self.values(self.builder.or_(self.bits(high), self.builder.lshr(self.bits(low), self.ints(16))))

    def code_values(self, words: ir.Value, position: int) -> ir.Value:
        """The code at `position` of each word, as float32."""
        builder = self.builder
        codes = builder.lshr(words, self.ints(4 * position))  # a look-up ignores the bits above its index
        if self.name.startswith("avx512"):
            return self._call("llvm.x86.avx512.permvar.sf.512", self.floats, self.floats(_CODE_VALUES), codes)
        if self.name == "avx2":
            # The table has no room for the sign. So the whole code is xored in, and the table cancels its low bits.
            table = builder.xor(self.bits(self.floats(list(MAGNITUDES))), self.ints([i << 28 for i in range(8)]))
            found = self._call("llvm.x86.avx2.permps", self.floats, self.values(table), codes)
            return self.values(builder.xor(self.bits(found), builder.shl(codes, self.ints(28))))
        return self._small_floats(codes, exponent_bits=2, mantissa_bits=1)

    def code_pairs(self, words: ir.Value, position: int) -> ir.Value:
        """The code at `position` of each half of each word, as bfloat16."""
        shorts = ir.VectorType(ir.IntType(16), 2 * self.lanes)
        codes = self.builder.bitcast(self.builder.lshr(words, self.ints(4 * position)), shorts)
        table = np.array(2 * _CODE_VALUES, np.float32).view(np.int32) >> 16  # twice, as the index has five bits
        return self._call("llvm.x86.avx512.permvar.hi.512", shorts, shorts(table.tolist()), codes)

    def scale_values(self, scale_bytes: ir.Value, format: Format) -> ir.Value:
        builder = self.builder
        fields = builder.zext(scale_bytes, self.ints)
        if format != NVFP4:
            return self.values(self.largest(builder.shl(fields, self.ints(23)), self.ints(1 << 22)))  # byte 0: 2^-127
        if self.name == "portable":
            return self._small_floats(fields, exponent_bits=4, mantissa_bits=3)
        # Under a 0 for the exponent's top bit, E4M3 is a float16 of 1/256 its value, subnormals included.
        shorts, halves = (ir.VectorType(kind, self.lanes) for kind in (ir.IntType(16), ir.HalfType()))
        placed = builder.and_(builder.shl(builder.sext(scale_bytes, shorts), shorts(7)), shorts(0xBF80))
        return builder.fmul(builder.fpext(builder.bitcast(placed, halves), self.floats), self.floats(256.0))

    def round_to_e4m3(self, values: ir.Value) -> ir.Value:
        """Of values under 448. Adding 1.5 * 2^20 times a value's binade leaves it three bits of mantissa."""
        builder = self.builder
        binade = self.largest(builder.and_(self.bits(values), self.ints(EXPONENT)), self.ints(127 - 6 << 23))
        large = self.values(builder.add(binade, self.ints(20 << 23 | 1 << 22)))
        return builder.fsub(builder.fadd(values, large), large)

    def limited(self, values: ir.Value, limit: float) -> ir.Value:
        bound = self.spread(values.type.element(limit))
        low = self.builder.fneg(bound)
        values = self.builder.select(self.builder.fcmp_ordered("<", values, bound), values, bound)
        return self.builder.select(self.builder.fcmp_ordered(">", values, low), values, low)

    def largest(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.select(self.builder.icmp_signed(">", a, b), a, b)

    def bits(self, values: ir.Value) -> ir.Value:
        return self.builder.bitcast(values, self.ints)

    def values(self, bits: ir.Value) -> ir.Value:
        return self.builder.bitcast(bits, self.floats)

    def _small_floats(self, fields: ir.Value, exponent_bits: int, mantissa_bits: int) -> ir.Value:
        """E2M1 or E4M3 in each lane's low bits. No float32 on the way is subnormal, which would be slow."""
        builder, width, bias = self.builder, exponent_bits + mantissa_bits, 2 ** (exponent_bits - 1) - 1
        size = builder.shl(builder.and_(fields, self.ints(2**width - 1)), self.ints(23 - mantissa_bits))
        normal = self.values(builder.add(size, self.ints(127 - bias << 23)))
        # Where the exponent field is 0, this takes the leading 1 away again. Elsewhere it is the larger of the two.
        subnormal = builder.fsub(builder.fadd(normal, normal), self.floats(2.0 ** (1 - bias)))
        magnitude = builder.select(builder.fcmp_ordered("<", subnormal, normal), subnormal, normal)
        sign = builder.and_(builder.shl(fields, self.ints(31 - width)), self.ints(SIGN))
        return self.values(builder.or_(self.bits(magnitude), sign))

    def _call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), arguments)
