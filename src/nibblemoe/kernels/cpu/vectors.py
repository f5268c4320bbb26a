"""Vector arithmetic as LLVM instructions: codes and scale bytes to float32, and multiply-adds.

Only the look-ups and the dot products name a processor's instructions. LLVM translates the rest for any other.
"""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from nibblemoe.formats import NVFP4, Format
from nibblemoe.formats.spec import MAGNITUDES
from nibblemoe.kernels.cpu.instructions import InstructionSet
from nibblemoe.kernels.cpu.jit import declared

BYTE, SHORT, INT, LONG, FLOAT = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
SIGN, EXPONENT = 1 << 31, 0xFF << 23
_CODE_VALUES = [*MAGNITUDES, *(-value for value in MAGNITUDES)]
_CODE_BYTES = np.array(_CODE_VALUES, "<f4").view(np.uint8).reshape(16, 4).T.tolist()


class Vectors:
    """Each method adds instructions to `builder`, and returns the vector that they compute."""

    def __init__(self, builder: ir.IRBuilder, instructions: InstructionSet):
        self.builder = builder
        self.name, self.lanes = instructions.name, instructions.lanes
        self._vnni = instructions.vnni
        self.bytes, self.ints, self.floats = (ir.VectorType(kind, self.lanes) for kind in (BYTE, INT, FLOAT))
        self.all_bytes, self.all_shorts = ir.VectorType(BYTE, 4 * self.lanes), ir.VectorType(SHORT, 2 * self.lanes)

    def at(self, base: ir.Value, offset: ir.Value | int) -> ir.Value:
        return self.builder.gep(base, [LONG(offset) if isinstance(offset, int) else offset])

    def load(self, kind: ir.Type, base: ir.Value, offset: ir.Value | int) -> ir.Value:
        return self.builder.load(self.builder.bitcast(self.at(base, offset), kind.as_pointer()), align=1)

    def store(self, value: ir.Value, base: ir.Value, offset: ir.Value | int) -> None:
        self.builder.store(value, self.builder.bitcast(self.at(base, offset), value.type.as_pointer()), align=1)

    def prefetch(self, base: ir.Value, offset: ir.Value | int, level: int = 2) -> None:
        """Into that level of the cache. It is only a hint, which no address can make fail."""
        self._call("llvm.prefetch.p0", ir.VoidType(), self.at(base, offset), INT(0), INT(4 - level), INT(1))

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
        if self.lanes == 16:
            return self._call("llvm.x86.avx512.permvar.sf.512", self.floats, self.floats(_CODE_VALUES), codes)
        return self._small_floats(codes, exponent_bits=2, mantissa_bits=1)

    def word_values(self, words: ir.Value) -> list[ir.Value]:
        """All 8 codes of each word as float32. Two look-ups give the two bytes of 32 values in bfloat16."""
        builder, values = self.builder, {}
        sixteens = range(0, 4 * self.lanes, 16)  # no byte crosses from one to another
        gathered = [
            first + 4 * word + half + byte
            for first in sixteens
            for half in (0, 1)
            for word in range(4)
            for byte in (0, 2)
        ]
        codes = builder.bitcast(words, self.all_bytes)
        for nibble, indices in enumerate(self.nibbles(self.shuffle(codes, codes, gathered))):
            low, high = (self.look_up(table, indices) for table in _CODE_BYTES[2:])
            for half in range(2):
                zipped = [
                    first + 8 * half + i + side for first in sixteens for i in range(8) for side in (0, 4 * self.lanes)
                ]
                pairs = self.bits(self.shuffle(low, high, zipped))
                values[2 * half + nibble] = builder.shl(pairs, self.ints(16))
                values[2 * half + nibble + 4] = builder.and_(pairs, self.ints(-1 << 16))
        return [self.values(values[column]) for column in range(8)]

    def shuffle(self, a: ir.Value, b: ir.Value, order: Sequence[int]) -> ir.Value:
        return self.builder.shuffle_vector(a, b, ir.VectorType(INT, len(order))(list(order)))

    def nibbles(self, words: ir.Value) -> list[ir.Value]:
        """The low one of each byte, and the high one."""
        builder, shorts = self.builder, self.all_shorts
        halves = builder.bitcast(words, shorts), builder.lshr(builder.bitcast(words, shorts), shorts(4))
        return [builder.bitcast(builder.and_(half, shorts(0x0F0F)), self.all_bytes) for half in halves]

    def look_up(self, table: Sequence[int], indices: ir.Value) -> ir.Value:
        """Bytes from a table of 16."""
        builder, kind = self.builder, self.all_bytes
        if self.name == "avx2":
            return self._call("llvm.x86.avx2.pshuf.b", kind, kind(2 * list(table)), indices)
        if self._vnni:
            return self._call("llvm.x86.avx512.pshuf.b.512", kind, kind(4 * list(table)), indices)
        if self.name == "neon":
            return self._by_halves("llvm.aarch64.neon.tbl1.v16i8", kind(2 * list(table)), indices)
        found = [kind(value) for value in table]
        for bit in range(4):
            clear = builder.icmp_unsigned("==", builder.and_(indices, kind(1 << bit)), kind(0))
            found = [builder.select(clear, *pair) for pair in zip(found[::2], found[1::2], strict=True)]
        return found[0]

    def add_byte_products(self, small: ir.Value, signed: ir.Value, sums: ir.Value | None) -> ir.Value:
        """Partly summed within each word. The `small` bytes are from 0 to 24, so four results can be added."""
        builder, shorts, words = self.builder, self.all_shorts, self.ints(0) if sums is None else sums
        if self._vnni:
            return self._call("llvm.x86.avx512.vpdpbusd.512", self.ints, words, self.bits(small), signed)
        if self.name == "neon":
            both = (builder.bitcast(each, self.all_bytes) for each in (small, signed))
            return self._by_halves("llvm.aarch64.neon.sdot.v4i32.v16i8", words, *both)
        if self.name == "avx2":
            products = self._call("llvm.x86.avx2.pmadd.ub.sw", shorts, small, builder.bitcast(signed, self.all_bytes))
        else:
            products = builder.add(*map(builder.mul, self._halves(small, shorts), self._halves(signed, shorts)))
        return products if sums is None else builder.add(sums, products)

    def word_sums(self, products: ir.Value, shift: int) -> ir.Value:
        """Of `add_byte_products`, shifted left."""
        if self.name == "avx2":
            free = shift if shift < 15 else 0
            sums, shift = (
                self._call("llvm.x86.avx2.pmadd.wd", self.ints, products, self.all_shorts(1 << free)),
                shift - free,
            )
        else:
            sums = products if products.type == self.ints else self.builder.add(*self._halves(products, self.ints))
        return self.builder.shl(sums, self.ints(shift))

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

    def _by_halves(self, name: str, *arguments: ir.Value) -> ir.Value:
        """An instruction of 128 bits, on vectors of 256. Its result is of its first argument's type."""
        results = []
        for half in range(2):
            sizes = (each.type.count // 2 for each in arguments)
            own = [
                self.shuffle(each, each, range(half * n, (half + 1) * n))
                for each, n in zip(arguments, sizes, strict=True)
            ]
            results.append(self._call(name, own[0].type, *own))
        return self.shuffle(results[0], results[1], range(arguments[0].type.count))

    def _halves(self, values: ir.Value, kind: ir.VectorType) -> list[ir.Value]:
        """Of each lane of that kind, with their signs."""
        builder, half = self.builder, kind(kind.element.width // 2)
        whole = builder.bitcast(values, kind)
        return [builder.ashr(builder.shl(whole, half), half), builder.ashr(whole, half)]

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
        return declared(self.builder, name, result, *arguments)
