"""A tile in bfloat16 times any number of tokens, with Intel's AMX.

A tile lies as AMX wants its second operand: each line holds a pair of columns of every row. The tokens lie apart, so 16
at a time are copied side by side to be its first. Four registers hold their sums with the panel's 64 rows.
"""

import struct

from llvmlite import ir
from numba.core import cgutils

from nibblemoe.kernels.cpu.jit import declared
from nibblemoe.kernels.cpu.jobs import TILE_FLOATS
from nibblemoe.kernels.cpu.vectors import BYTE, FLOAT, LONG, Vectors

SIDE, REGISTERS = 16, 8  # a register is 16 rows of 16 float32 values, or of pairs of bfloat16
_ROWS = 4 * SIDE
_LINES = TILE_FLOATS // _ROWS
_SUMS, _TOKENS, _WEIGHTS = range(4), 4, (5, 6, 7, 5)
_CONFIG = struct.pack("<B15x8H16x8B8x", 1, *[4 * SIDE] * REGISTERS, *[SIDE] * REGISTERS)


class Registers:
    """The instructions. A stride is in float32 values."""

    def __init__(self, builder: ir.IRBuilder):
        self._builder = builder

    def configure(self) -> None:
        config = cgutils.global_constant(self._builder, "amx_config", cgutils.make_bytearray(_CONFIG))
        self._call("ldtilecfg", self._builder.bitcast(config, BYTE.as_pointer()))

    def load(self, register: int, address: ir.Value, stride: int) -> None:
        self._call("tileloadd64", BYTE(register), self._builder.bitcast(address, BYTE.as_pointer()), LONG(4 * stride))

    def store(self, register: int, address: ir.Value, stride: int) -> None:
        self._call("tilestored64", BYTE(register), self._builder.bitcast(address, BYTE.as_pointer()), LONG(4 * stride))

    def dot_add(self, sums: int, first: int, second: int) -> None:
        self._call("tdpbf16ps", BYTE(sums), BYTE(first), BYTE(second))

    def release(self) -> None:
        self._call("tilerelease")

    def _call(self, name: str, *arguments: ir.Value) -> None:
        declared(self._builder, f"llvm.x86.{name}", ir.VoidType(), *arguments)


def multiply(
    vectors: Vectors, tile: ir.Value, lines: ir.Value, rows: ir.Value, width: ir.Value, index: ir.Value,
    tokens: ir.Value, acc: ir.Value,
) -> None:  # fmt: skip
    """Add to `acc`, which has room for a multiple of 16 tokens. Lines come in eights, and are filled up to sixteens."""
    builder, zeros = vectors.builder, vectors.floats(0.0)
    registers, gathered = Registers(builder), cgutils.alloca_once(builder, FLOAT, SIDE * _LINES)
    gathered.align, whole = 64, builder.and_(lines, LONG(-SIDE))
    ragged = builder.icmp_signed("!=", whole, lines)
    with builder.if_then(ragged):
        for place in range(0, SIDE // 2 * _ROWS, SIDE):
            vectors.store(zeros, vectors.at(tile, builder.mul(lines, LONG(_ROWS))), place)
    registers.configure()
    with cgutils.for_range_slice(builder, LONG(0), tokens, LONG(SIDE)) as (first, _):
        count = declared(builder, "llvm.smin.i64", LONG, builder.sub(tokens, first), LONG(SIDE))
        with cgutils.for_range(builder, count) as token:
            source = vectors.at(rows, builder.mul(vectors.load(LONG, index, builder.add(first, token.index)), width))
            target = vectors.at(gathered, builder.mul(token.index, LONG(_LINES)))
            with cgutils.for_range_slice(builder, LONG(0), whole, LONG(SIDE)) as (line, _):
                vectors.store(vectors.load(vectors.floats, source, line), target, line)
            with builder.if_then(ragged):
                vectors.store(zeros, target, whole)
                vectors.store(vectors.load(ir.VectorType(FLOAT, SIDE // 2), source, whole), target, whole)
        sums = [vectors.at(vectors.at(acc, builder.mul(first, LONG(_ROWS))), SIDE * each) for each in _SUMS]
        for register in _SUMS:
            registers.load(register, sums[register], _ROWS)
        with cgutils.for_range_slice(builder, LONG(0), lines, LONG(SIDE)) as (line, _):
            registers.load(_TOKENS, vectors.at(gathered, line), _LINES)
            weights = vectors.at(tile, builder.mul(line, LONG(_ROWS)))
            for register in _SUMS:
                registers.load(_WEIGHTS[register], vectors.at(weights, SIDE * register), _ROWS)
                registers.dot_add(register, _TOKENS, _WEIGHTS[register])
        for register in _SUMS:
            registers.store(register, sums[register], _ROWS)
    registers.release()
