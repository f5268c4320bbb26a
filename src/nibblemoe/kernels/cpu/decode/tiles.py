"""Float32 tokens times a matrix that lies row by row, as a model's weights, keys and values do.

    dots:   out[token, row] = x[token] . matrix[row]. A vector's lanes are columns, and are summed at the end
    blend:  acc[token] += the sum over rows of shares[token, row] matrix[row]

A result has the same bits whichever tokens and rows are beside it.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nibblemoe.formats import NVFP4
from nibblemoe.kernels.cpu.decode.jobs import BFLOAT16, FLOAT32, FP8
from nibblemoe.kernels.cpu.instructions import INSTRUCTION_SETS, InstructionSet
from nibblemoe.kernels.cpu.jit import at, declared
from nibblemoe.kernels.cpu.jobs import Bytes, Floats
from nibblemoe.kernels.cpu.vectors import FLOAT, INT, LONG, SHORT, Vectors

ROWS = 4  # whose sums make one vector; also the vectors of columns that are blended at once
_SIZES = {BFLOAT16: 2, FLOAT32: 4, FP8: 1}
_AHEAD = 1024  # the distance of a prefetch, in bytes


def dots(instructions: InstructionSet) -> Callable[..., None]:
    name, group = instructions.name, instructions.dense_group

    def dots(
        kind: int, matrix: Bytes, first: int, stop: int, columns: int, x: Floats, tokens: int, out: Floats, stride: int,
        scales: Floats, block_rows: int, block_columns: int,
    ) -> None:  # fmt: skip
        """For the rows from `first` to `stop`. Only FP8 has scales."""
        groups = (tokens + group - 1) // group
        for part in range(groups):
            start, end = part * tokens // groups, (part + 1) * tokens // groups
            own = at(x, start * columns), at(out, start * stride), stride
            _dots(name, (kind, end - start), (matrix, first, stop, columns, *own, scales, block_rows, block_columns))

    return dots


def blend(instructions: InstructionSet) -> Callable[..., None]:
    name, group = instructions.name, instructions.dense_group

    def blend(
        kind: int, matrix: Bytes, first: int, stop: int, columns: int, shares: Floats, tokens: int, acc: Floats,
        stride: int,
    ) -> None:  # fmt: skip
        groups = (tokens + group - 1) // group
        for part in range(groups):
            start, end = part * tokens // groups, (part + 1) * tokens // groups
            own = at(shares, start * stride), at(acc, start * columns), stride
            _blend(name, (kind, end - start), (matrix, first, stop, columns, *own))

    return blend


class _Tiles:
    """Writes a loop for one kind of matrix and one number of tokens."""

    def __init__(self, builder: ir.IRBuilder, instructions: InstructionSet, kind: int, tokens: int):
        self._builder, self._vectors, self._kind, self._tokens = builder, Vectors(builder, instructions), kind, tokens

    def dots(
        self, matrix: ir.Value, first: ir.Value, stop: ir.Value, columns: ir.Value, x: ir.Value, out: ir.Value,
        stride: ir.Value, scales: ir.Value, block_rows: ir.Value, block_columns: ir.Value,
    ) -> None:  # fmt: skip
        builder, vectors, size = self._builder, self._vectors, _SIZES[self._kind]
        inputs, outputs, row_bytes = self._rows(x, columns), self._rows(out, stride), builder.mul(columns, LONG(size))
        # Rows from four quarters: memory gives four runs almost twice as fast as four rows that lie side by side.
        quarter = builder.sdiv(builder.add(builder.sub(stop, first), LONG(ROWS - 1)), LONG(ROWS))
        with cgutils.for_range(builder, builder.add(first, quarter), start=first) as row:
            rows = [builder.add(row.index, builder.mul(quarter, LONG(i))) for i in range(ROWS)]
            rows = [self._least(each, builder.sub(stop, LONG(1))) for each in rows]  # which stands in for the missing
            sources = [vectors.at(matrix, builder.mul(each, row_bytes)) for each in rows]
            totals = self._variables([[vectors.floats(0.0)] * ROWS] * self._tokens)

            def add_columns(start: ir.Value, end: ir.Value, factors: Sequence[ir.Value]) -> None:
                with cgutils.for_range_slice(builder, start, end, LONG(vectors.lanes)) as (column, _):
                    for source in sources if self._tokens <= 2 else ():
                        vectors.prefetch(vectors.at(source, builder.mul(column, LONG(size))), _AHEAD, level=1)
                    weights = [self._load(source, column) for source in sources]
                    weights = list(map(builder.fmul, weights, factors)) or weights
                    self._add([vectors.load(vectors.floats, own, column) for own in inputs], weights, totals)

            if self._kind != FP8:
                add_columns(LONG(0), columns, [])
            else:
                blocks = builder.sdiv(builder.add(columns, builder.sub(block_columns, LONG(1))), block_columns)
                own_scales = [vectors.at(scales, builder.mul(builder.sdiv(each, block_rows), blocks)) for each in rows]
                with cgutils.for_range_slice(builder, LONG(0), columns, block_columns) as (start, block):
                    factors = [vectors.spread(vectors.load(FLOAT, own, block)) for own in own_scales]
                    add_columns(start, self._least(builder.add(start, block_columns), columns), factors)
            for own, target in zip(totals, outputs, strict=True):
                sums = self._sums([builder.load(total) for total in own])
                for i, each in enumerate(rows):
                    vectors.store(builder.extract_element(sums, INT(i)), target, each)

    def blend(
        self, matrix: ir.Value, first: ir.Value, stop: ir.Value, columns: ir.Value, shares: ir.Value, acc: ir.Value,
        stride: ir.Value,
    ) -> None:  # fmt: skip
        builder, vectors = self._builder, self._vectors
        inputs, outputs = self._rows(shares, stride), self._rows(acc, columns)
        row_bytes, whole = (
            builder.mul(columns, LONG(_SIZES[self._kind])),
            builder.and_(columns, LONG(-ROWS * vectors.lanes)),
        )
        for start, end, width in (LONG(0), whole, ROWS), (whole, columns, 1):
            with cgutils.for_range_slice(builder, start, end, LONG(width * vectors.lanes)) as (column, _):
                places = [builder.add(column, LONG(i * vectors.lanes)) for i in range(width)]
                totals = self._variables([[vectors.load(vectors.floats, own, i) for i in places] for own in outputs])
                with cgutils.for_range(builder, stop, start=first) as row:
                    source = vectors.at(matrix, builder.mul(row.index, row_bytes))
                    vectors.prefetch(vectors.at(source, builder.mul(column, LONG(_SIZES[self._kind]))), _AHEAD, level=1)
                    values = [self._load(source, place) for place in places]
                    self._add([vectors.spread(vectors.load(FLOAT, own, row.index)) for own in inputs], values, totals)
                for target, own in zip(outputs, totals, strict=True):
                    for place, total in zip(places, own, strict=True):
                        vectors.store(builder.load(total), target, place)

    def _load(self, row: ir.Value, column: ir.Value) -> ir.Value:
        builder, vectors = self._builder, self._vectors
        start = builder.mul(column, LONG(_SIZES[self._kind]))
        if self._kind == BFLOAT16:
            halves = vectors.load(ir.VectorType(SHORT, vectors.lanes), row, start)
            return vectors.values(builder.shl(builder.zext(halves, vectors.ints), vectors.ints(16)))
        if self._kind == FP8:
            return vectors.scale_values(vectors.load(vectors.bytes, row, start), NVFP4)  # which are E4M3 too
        return vectors.load(vectors.floats, row, start)

    def _add(self, inputs: Sequence[ir.Value], weights: Sequence[ir.Value], totals: list[list[ir.Value]]) -> None:
        for place, weight in enumerate(weights):
            for value, own in zip(inputs, totals, strict=True):
                self._builder.store(
                    self._vectors.multiply_add(weight, value, self._builder.load(own[place])), own[place]
                )

    def _sums(self, four: Sequence[ir.Value]) -> ir.Value:
        """Of each one's lanes, as a vector of four."""
        builder, vectors = self._builder, self._vectors
        fours = range(0, vectors.lanes, 4)

        def neighbours(a: ir.Value, b: ir.Value) -> ir.Value:
            even = [start + side + i for start in fours for side in (0, vectors.lanes) for i in (0, 2)]
            return builder.fadd(vectors.shuffle(a, b, even), vectors.shuffle(a, b, [i + 1 for i in even]))

        both = neighbours(neighbours(*four[:2]), neighbours(*four[2:]))
        return reduce(builder.fadd, [vectors.shuffle(both, both, range(start, start + 4)) for start in fours])

    def _rows(self, base: ir.Value, stride: ir.Value) -> list[ir.Value]:
        return [self._vectors.at(base, self._builder.mul(stride, LONG(token))) for token in range(self._tokens)]

    def _variables(self, values: list[list[ir.Value]]) -> list[list[ir.Value]]:
        return [[cgutils.alloca_once_value(self._builder, value) for value in own] for own in values]

    def _least(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return declared(self._builder, "llvm.smin.i64", LONG, a, b)


def _intrinsic(loop: Callable[..., None], kinds: Sequence[int]) -> Any:
    def typed(typing: Any, name: Any, case: Any, arguments: Any) -> Any:
        instructions = INSTRUCTION_SETS[name.literal_value]

        def emit(context: Any, builder: ir.IRBuilder, _: Any, given: Any) -> None:
            chosen, values = (cgutils.unpack_tuple(builder, part) for part in given[1:])
            for constants in ((kind, tokens + 1) for kind in kinds for tokens in range(instructions.dense_group)):
                equal = [builder.icmp_signed("==", a, LONG(b)) for a, b in zip(chosen, constants, strict=True)]
                with builder.if_then(builder.and_(*equal)):
                    loop(_Tiles(builder, instructions, *constants), *values)

        return types.void(name, case, arguments), emit

    return intrinsic(prefer_literal=True)(typed)


_dots = _intrinsic(_Tiles.dots, [BFLOAT16, FLOAT32, FP8])
_blend = _intrinsic(_Tiles.blend, [BFLOAT16, FLOAT32])
