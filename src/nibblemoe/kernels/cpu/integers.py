"""One panel of one matrix times one run of tokens that are `records` of integers."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nibblemoe.formats.spec import MAGNITUDES
from nibblemoe.kernels.cpu.instructions import VARIANTS, Variant
from nibblemoe.kernels.cpu.jit import inner
from nibblemoe.kernels.cpu.jobs import RECORD_COLUMNS, Bytes, Floats, Longs, record_stride, record_words
from nibblemoe.kernels.cpu.loops import Loops
from nibblemoe.kernels.cpu.records import OFFSET, PART_WORDS
from nibblemoe.kernels.cpu.vectors import FLOAT, INT, LONG
from nibblemoe.kernels.layouts.strips import STRIP_ROWS

_TABLE = [OFFSET + sign * int(2 * value) for sign in (1, -1) for value in MAGNITUDES]
_stride = inner(record_stride)


def gemm(variant: Variant) -> Callable[..., None]:
    name, panel_rows = variant.name, variant.instructions.panel_rows
    block_words = variant.format.block // RECORD_COLUMNS * record_words(variant.parts)

    def integer_panel(
        weights: Bytes, strips: int, blocks: int, unit: float, ahead: Bytes, inputs: Floats, bfloat16_inputs: Floats,
        paired: int, by_block: int, index: Longs, tokens: int, tile: Floats, acc: Floats,
    ) -> None:  # fmt: skip
        """As `panel.gemm`, with rows of records for `inputs`."""
        for place in range(tokens * panel_rows):
            acc[place] = 0
        stride = _stride(blocks * block_words)
        _multiply(name, (weights, strips, blocks, unit, ahead, inputs, stride, index, tokens, tile, acc))

    return integer_panel


@intrinsic(prefer_literal=True)
def _multiply(typing: Any, name: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, _: Any, given: Any) -> None:
        _IntegerLoops(builder, VARIANTS[name.literal_value]).run(*cgutils.unpack_tuple(builder, given[1]))

    return types.void(name, arguments), emit


class _IntegerLoops(Loops):
    """A record's columns are decoded into registers, and all tokens pass by them. So there is no tile."""

    def run(
        self, weights: ir.Value, strips: ir.Value, blocks: ir.Value, unit: ir.Value, ahead: ir.Value, inputs: ir.Value,
        stride: ir.Value, index: ir.Value, tokens: ir.Value, scratch: ir.Value, acc: ir.Value,
    ) -> None:  # fmt: skip
        builder, vectors = self._builder, self._vectors
        rows = builder.bitcast(scratch, inputs.type.as_pointer())
        with cgutils.for_range(builder, tokens) as token:
            row = vectors.at(inputs, builder.mul(vectors.load(LONG, index, token.index), stride))
            builder.store(row, vectors.at(rows, token.index))

        size = record_words(self._variant.parts)
        count = builder.mul(blocks, LONG(records := self._variant.format.block // RECORD_COLUMNS))

        def place_of(record: ir.Value) -> list[ir.Value]:
            return self._places(weights, strips, blocks, builder.udiv(record, LONG(records)))

        def codes_of(record: ir.Value) -> list[list[ir.Value]]:
            self._prefetch(ahead, builder.udiv(record, LONG(records)))
            start = builder.mul(builder.urem(record, LONG(records)), LONG(STRIP_ROWS * RECORD_COLUMNS // 2))
            places = [vectors.at(place, start) for place in place_of(record)]
            words = zip(*(self._words(places, word, 0) for word in range(2)), strict=True)
            return [[vectors.look_up(_TABLE, half) for word in own for half in vectors.nibbles(word)] for own in words]

        def record_of(token: ir.Value, record: ir.Value) -> ir.Value:
            return vectors.at(builder.load(vectors.at(rows, token)), builder.mul(record, LONG(size)))

        def totals_of(token: ir.Value) -> list[ir.Value]:
            own = vectors.at(acc, builder.mul(token, LONG(self._panel_rows)))
            return [builder.bitcast(vectors.at(own, row), vectors.floats.as_pointer()) for row in self._first_rows]

        with builder.if_else(builder.icmp_signed("==", tokens, LONG(1))) as (one, more):
            with one, self._accumulators(1, acc, resume=False) as (totals,):
                # A record's sums are added in the next one's turn. As one chain they are more than a core looks ahead.
                def finish(record: ir.Value) -> None:
                    scales = self._scales(place_of(record), unit)
                    self._add_sums(record_of(LONG(0), record), list(map(builder.load, held)), scales, totals)

                first = self._sums(record_of(LONG(0), LONG(0)), codes_of(LONG(0)))
                held = [cgutils.alloca_once_value(builder, value) for value in first]
                with cgutils.for_range(builder, count, start=LONG(1)) as loop:
                    finish(builder.sub(loop.index, LONG(1)))
                    for value, variable in zip(
                        self._sums(record_of(LONG(0), loop.index), codes_of(loop.index)), held, strict=True
                    ):
                        builder.store(value, variable)
                finish(builder.sub(count, LONG(1)))
            with more, cgutils.for_range(builder, count) as loop:
                codes, scales = codes_of(loop.index), self._scales(place_of(loop.index), unit)
                with cgutils.for_range(builder, tokens) as token:
                    record = record_of(token.index, loop.index)
                    self._add_sums(record, self._sums(record, codes), scales, totals_of(token.index))

    def _sums(self, record: ir.Value, codes: Sequence[Sequence[ir.Value]]) -> list[ir.Value]:
        builder, vectors, totals = self._builder, self._vectors, list[ir.Value]()
        for part in range(self._variant.parts):
            sums: list[Any] = [None] * len(codes)
            for place, own in enumerate(zip(*codes, strict=True)):
                columns = vectors.spread(vectors.load(INT, record, PART_WORDS * part + place))
                sums = [vectors.add_byte_products(each, columns, last) for each, last in zip(own, sums, strict=True)]
            sums = [vectors.word_sums(each, 8 * part) for each in sums]
            totals = list(map(builder.add, totals, sums)) or sums
        return totals

    def _add_sums(
        self, record: ir.Value, sums: Sequence[ir.Value], scales: Sequence[ir.Value], totals: Sequence[ir.Value]
    ) -> None:
        builder, vectors, parts = self._builder, self._vectors, self._variant.parts
        scale, correction = (vectors.spread(vectors.load(FLOAT, record, PART_WORDS * parts + i)) for i in range(2))
        for own, weight_scale, total in zip(sums, scales, totals, strict=True):
            if parts == 1:
                value = vectors.multiply_add(builder.sitofp(own, vectors.floats), scale, correction)
            else:
                value = builder.fmul(builder.sitofp(builder.add(own, vectors.bits(correction)), vectors.floats), scale)
            builder.store(vectors.multiply_add(value, weight_scale, builder.load(total, align=4)), total, align=4)
