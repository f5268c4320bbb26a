"""Tokens as integers. Each 16 columns become a record of words: four for each int8 part, a scale and a correction.

A part's words hold the columns [0 2 4 6] [1 3 5 7] [8 10 12 14] [9 11 13 15], as a word of codes gives them. The codes
are doubled, which makes them whole, and have 12 added, since x86 wants one operand unsigned. So the scale is halved,
and the correction takes the 12 off again, exactly:

    one part     The scale has 8 significant bits and a sum of products 16. The correction is a float32, to be added
                 to their product.
    three parts  They are the digits of 24-bit numbers in base 256, the lowest first, under a power of two. The
                 correction is an int32, to be added to the sum.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from nibblemoe.kernels.cpu.jit import at, declared, take_task
from nibblemoe.kernels.cpu.jobs import RECORD_COLUMNS, Floats, Recording, record_words
from nibblemoe.kernels.cpu.vectors import BYTE, EXPONENT, FLOAT, INT, LONG, SIGN

OFFSET, PART_WORDS = 12, RECORD_COLUMNS // 4
_COLUMNS = [word + half + step for word in (0, 8) for half in (0, 1) for step in (0, 2, 4, 6)]
_FLOATS, _INTS, _BYTES = (ir.VectorType(kind, RECORD_COLUMNS) for kind in (FLOAT, INT, BYTE))
_LEAST_SCALE = 2 << 23  # whose half is not subnormal


def writer(parts: int) -> Callable[..., None]:
    words = record_words(parts)

    def write_records(thread: int, end: int, address: list[Recording]) -> None:
        job = address[0]
        while True:
            task = take_task(address)
            if task >= job.tasks:
                return
            for row in range(task * job.rows // job.tasks, (task + 1) * job.rows // job.tasks):
                source, target = at(job.inputs, row * job.columns), at(job.outputs, row * job.stride)
                for record in range(job.columns // RECORD_COLUMNS):
                    _write(parts, at(source, record * RECORD_COLUMNS), at(target, record * words))

    return write_records


@intrinsic(prefer_literal=True)
def _write(typing: Any, parts: Any, source: Floats, target: Floats) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, _: Any, given: Any) -> None:
        count, values = parts.literal_value, builder.load(builder.bitcast(given[1], _FLOATS.as_pointer()), align=1)

        def store(value: ir.Value, word: int) -> None:
            builder.store(value, builder.bitcast(builder.gep(given[2], [LONG(word)]), value.type.as_pointer()), align=1)

        scale = _scale(builder, values, count)
        spread = builder.insert_element(_FLOATS(ir.Undefined), scale, INT(0))
        ratios = builder.fdiv(values, builder.shuffle_vector(spread, spread, _INTS(0)))
        ratios = builder.select(builder.fcmp_ordered("ord", scale, scale), ratios, _FLOATS(0.0))
        numbers = builder.fptosi(declared(builder, "llvm.rint.v16f32", _FLOATS, ratios), _INTS)
        for part in range(count):
            digits = builder.ashr(builder.add(numbers, _INTS(0x8080 >> 8 * (2 - part))), _INTS(8 * part))
            digits = builder.trunc(digits, _BYTES)
            store(builder.shuffle_vector(digits, digits, _INTS(_COLUMNS)), PART_WORDS * part)
        store(half := builder.fmul(scale, FLOAT(0.5)), PART_WORDS * count)
        correction = builder.mul(declared(builder, "llvm.vector.reduce.add.v16i32", INT, numbers), INT(-OFFSET))
        store(
            correction if count > 1 else builder.fmul(builder.sitofp(correction, FLOAT), half), PART_WORDS * count + 1
        )

    return types.void(parts, source, target), emit


def _scale(builder: ir.IRBuilder, values: ir.Value, parts: int) -> ir.Value:
    """The least under which no top digit passes 127, or NaN if a value is not finite."""
    sizes = builder.and_(builder.bitcast(values, _INTS), _INTS(SIGN - 1))
    largest = declared(builder, "llvm.vector.reduce.smax.v16i32", INT, sizes)
    wanted = builder.fmul(builder.bitcast(largest, FLOAT), FLOAT(256.0 ** (1 - parts) / 127))
    dropped = 1 << (16 if parts == 1 else 23)
    bits = builder.and_(builder.add(builder.bitcast(wanted, INT), INT(dropped - 1)), INT(-dropped))
    scale = builder.bitcast(declared(builder, "llvm.smax.i32", INT, bits, INT(_LEAST_SCALE)), FLOAT)
    return builder.select(builder.icmp_signed("<", largest, INT(EXPONENT)), scale, FLOAT(float("nan")))
