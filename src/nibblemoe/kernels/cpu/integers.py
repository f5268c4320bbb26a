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

        def each_record(body: Callable[..., None]) -> None:
            records, size = self._variant.format.block // RECORD_COLUMNS, record_words(self._variant.parts)
            with cgutils.for_range(builder, blocks) as loop:
                self._prefetch(ahead, loop.index)
                places = self._places(weights, strips, blocks, loop.index)
                scales = self._scales(places, unit)
                for record in range(records):
                    start = builder.add(builder.mul(loop.index, LONG(records * size)), LONG(record * size))
                    words = [self._words(places, 2 * record + word, 0) for word in range(2)]
                    codes = [
                        [vectors.look_up(_TABLE, half) for word in own for half in vectors.nibbles(word)]
                        for own in zip(*words, strict=True)
                    ]
                    body(start, codes, scales)

        def all_tokens(start: ir.Value, codes: Sequence[Sequence[ir.Value]], scales: Sequence[ir.Value]) -> None:
            with cgutils.for_range(builder, tokens) as token:
                own = vectors.at(acc, builder.mul(token.index, LONG(self._panel_rows)))
                totals = [
                    builder.bitcast(vectors.at(own, row), vectors.floats.as_pointer()) for row in self._first_rows
                ]
                self._add_record(vectors.at(builder.load(vectors.at(rows, token.index)), start), codes, scales, totals)

        with builder.if_else(builder.icmp_signed("==", tokens, LONG(1))) as (one, more):
            with one, self._accumulators(1, acc, resume=False) as (totals,):
                first = builder.load(rows)
                each_record(
                    lambda start, codes, scales: self._add_record(vectors.at(first, start), codes, scales, totals)
                )
            with more:
                each_record(all_tokens)

    def _add_record(
        self, record: ir.Value, codes: Sequence[Sequence[ir.Value]], scales: Sequence[ir.Value],
        totals: Sequence[ir.Value],
    ) -> None:  # fmt: skip
        builder, vectors, parts = self._builder, self._vectors, self._variant.parts

        def word(kind: ir.Type, place: int) -> ir.Value:
            return vectors.spread(vectors.load(kind, record, place))

        def dots(part: int) -> list[ir.Value]:
            sums: list[ir.Value] = []
            for place, own in enumerate(zip(*codes, strict=True)):
                columns = word(INT, PART_WORDS * part + place)
                products = [vectors.byte_products(each, columns) for each in own]
                sums = list(map(builder.add, sums, products)) or products
            return [vectors.word_sums(each, 8 * part) for each in sums]

        sums = dots(0)
        for part in range(1, parts):
            sums = list(map(builder.add, sums, dots(part)))
        scale, correction = word(FLOAT, PART_WORDS * parts), word(FLOAT, PART_WORDS * parts + 1)
        for own, weight_scale, total in zip(sums, scales, totals, strict=True):
            if parts == 1:
                value = vectors.multiply_add(builder.sitofp(own, vectors.floats), scale, correction)
            else:
                value = builder.fmul(builder.sitofp(builder.add(own, vectors.bits(correction)), vectors.floats), scale)
            builder.store(vectors.multiply_add(value, weight_scale, builder.load(total, align=4)), total, align=4)
