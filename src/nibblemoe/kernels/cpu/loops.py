"""The three inner loops of a panel's GEMM, unrolled so that all accumulators stay in registers.

    stream:      dequantise weights in registers, and multiply them by a few tokens at once
    dequantize:  dequantise some columns into a tile that fits the first-level cache
    multiply:    multiply that tile by more tokens

Each adds a row's products one at a time, in `_ORDER` within each word's columns. That is the order of the bfloat16
instruction, on codes from the word's two halves. So a sum has the same bits whichever loop made it, and whatever other
tokens were there. The exceptions are AMX, and a stream `by_block`, which saves a multiplication for each weight by
scaling each block's sum.

In bfloat16, a token's values are paired in the same way, and each pair takes one float32's place.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

from llvmlite import ir
from numba.core import cgutils

from nibblemoe.kernels.cpu import amx
from nibblemoe.kernels.cpu.instructions import Variant
from nibblemoe.kernels.cpu.jobs import SMALLEST_BFLOAT16_OPERAND
from nibblemoe.kernels.cpu.vectors import FLOAT, LONG, SIGN, Vectors
from nibblemoe.kernels.layouts.strips import STRIP_ROWS, WORD_CODES, block_bytes

_CACHE_LINE = 64
_SUMS_IN_FLIGHT = 4  # with fewer, each multiply-add waits for the one before it, so two blocks go at once
_HALF_WORD = WORD_CODES // 2
_ORDER = 4, 0, 5, 1, 6, 2, 7, 3


class Loops:
    """Writes the loops into a function. Every argument that is not a Python number is an LLVM value."""

    def __init__(self, builder: ir.IRBuilder, variant: Variant):
        self._builder, self._variant = builder, variant
        self._vectors = Vectors(builder, variant.instructions)
        self._panel_rows = variant.instructions.panel_rows
        self._first_rows = range(0, self._panel_rows, variant.instructions.lanes)  # of each vector

    def stream(
        self, by_block: bool, bfloat16: bool, tokens: int, weights: ir.Value, strips: ir.Value, blocks: ir.Value,
        unit: ir.Value, ahead: ir.Value, rows: ir.Value, index: ir.Value, acc: ir.Value,
    ) -> None:  # fmt: skip
        """Only a stream `by_block` can be in bfloat16."""
        builder, vectors, lines = self._builder, self._vectors, LONG(self._variant.format.block >> bfloat16)
        inputs = self._inputs(tokens, rows, index, builder.mul(blocks, lines))
        add, codes = (vectors.dot_add, self._code_pairs) if bfloat16 else (vectors.multiply_add, self._codes)

        def add_blocks(*numbers: ir.Value) -> None:
            places = [self._places(weights, strips, blocks, block) for block in numbers]
            here = [[vectors.at(row, builder.mul(block, lines)) for row in inputs] for block in numbers]
            for block in numbers:
                self._prefetch(ahead, block)
            if not by_block:
                for column, values in self._weights(places[0], self._scales(places[0], unit)):
                    self._add(add, values, here[0], column, totals)
                return
            parts = [self._variables(tokens) for _ in numbers]
            for columns in zip(*map(codes, places), strict=True):
                for (line, values), row, part in zip(columns, here, parts, strict=True):
                    self._add(add, values, row, line, part)
            for own, sums in zip(places, parts, strict=True):
                for part, scale, total in zip(
                    chain(*sums), self._scales(own, unit) * tokens, chain(*totals), strict=True
                ):
                    builder.store(vectors.multiply_add(builder.load(part), scale, builder.load(total)), total)

        with self._accumulators(tokens, acc, resume=False) as totals:
            first = LONG(0)
            if by_block and tokens * len(self._first_rows) < _SUMS_IN_FLIGHT:
                with cgutils.for_range_slice(builder, first, first := builder.and_(blocks, LONG(-2)), LONG(2)) as (
                    block,
                    _,
                ):
                    add_blocks(block, builder.add(block, LONG(1)))
            with cgutils.for_range(builder, blocks, start=first) as loop:
                add_blocks(loop.index)

    def dequantize(
        self, bfloat16: bool, weights: ir.Value, strips: ir.Value, blocks: ir.Value, unit: ir.Value, first: ir.Value,
        count: ir.Value, tile: ir.Value,
    ) -> ir.Value:  # fmt: skip
        """`count` blocks from `first` on, as [columns, rows]; in bfloat16, two columns share each float32's place.

        Returns whether the tile is good for `multiply`: in bfloat16, no scale may be tiny.
        """
        builder, vectors = self._builder, self._vectors
        lines = self._variant.format.block // (2 if bfloat16 else 1)
        tiny = cgutils.alloca_once_value(builder, vectors.ints(0))
        with cgutils.for_range(builder, count) as loop:
            places = self._places(weights, strips, blocks, builder.add(first, loop.index))
            scales = self._scales(places, unit)
            target = vectors.at(tile, builder.mul(loop.index, LONG(lines * self._panel_rows)))
            columns = self._weights(places, scales)
            for line in range(lines):
                values = next(columns)[1]
                if bfloat16:
                    values = list(map(vectors.join_bfloat16, values, next(columns)[1]))
                for row, value in zip(self._first_rows, values, strict=True):
                    vectors.store(value, target, line * self._panel_rows + row)
            for scale in scales if bfloat16 else ():
                size = builder.and_(vectors.bits(scale), vectors.ints(SIGN - 1))
                small = builder.fcmp_ordered("<", vectors.values(size), vectors.floats(SMALLEST_BFLOAT16_OPERAND))
                builder.store(builder.select(small, builder.or_(builder.load(tiny), size), builder.load(tiny)), tiny)
        found = builder.icmp_unsigned("!=", builder.load(tiny), vectors.ints(0))
        return builder.icmp_unsigned("==", builder.bitcast(found, mask := ir.IntType(vectors.lanes)), mask(0))

    def multiply(
        self, bfloat16: bool, tile: ir.Value, lines: ir.Value, ahead: ir.Value, ahead_bytes: ir.Value, rows: ir.Value,
        width: ir.Value, index: ir.Value, tokens: ir.Value, acc: ir.Value,
    ) -> None:  # fmt: skip
        """Add to `acc`. Tokens go in groups as equal as can be, none under half full, which share the prefetching."""
        builder, vectors, most = self._builder, self._vectors, self._variant.instructions.group
        if bfloat16 and self._variant.instructions.amx:
            with cgutils.for_range_slice(builder, LONG(0), ahead_bytes, LONG(_CACHE_LINE)) as (place, _):
                vectors.prefetch(ahead, place)
            return amx.multiply(vectors, tile, lines, rows, width, index, tokens, acc)
        groups = builder.udiv(builder.add(tokens, LONG(most - 1)), LONG(most))
        step = builder.add(builder.udiv(builder.sub(ahead_bytes, LONG(1)), builder.mul(lines, groups)), LONG(1))
        with cgutils.for_range(builder, groups) as loop:
            parts = loop.index, builder.add(loop.index, LONG(1))
            start, stop = (builder.udiv(builder.mul(part, tokens), groups) for part in parts)
            fetch = vectors.at(ahead, builder.mul(loop.index, builder.mul(step, lines)))
            own = vectors.at(index, start), vectors.at(acc, builder.mul(start, LONG(self._panel_rows)))
            for size in range(most // 2, most + 1):
                with builder.if_then(builder.icmp_signed("==", builder.sub(stop, start), LONG(size))):
                    self._multiply_group(bfloat16, size, tile, lines, fetch, step, rows, width, *own)

    def _multiply_group(
        self, bfloat16: bool, tokens: int, tile: ir.Value, lines: ir.Value, ahead: ir.Value, ahead_step: ir.Value,
        rows: ir.Value, width: ir.Value, index: ir.Value, acc: ir.Value,
    ) -> None:  # fmt: skip
        builder, vectors = self._builder, self._vectors
        inputs = self._inputs(tokens, rows, index, width)
        add, order = (vectors.dot_add, range(_HALF_WORD)) if bfloat16 else (vectors.multiply_add, _ORDER)
        with (
            self._accumulators(tokens, acc, resume=True) as totals,
            cgutils.for_range_slice(builder, LONG(0), lines, LONG(len(order))) as (line, _),
        ):
            source = vectors.at(tile, builder.mul(line, LONG(self._panel_rows)))
            here = [vectors.at(row, line) for row in inputs]
            for step, column in enumerate(order):
                if step % 2 == 0:
                    vectors.prefetch(ahead, builder.mul(builder.add(line, LONG(step)), ahead_step))
                start = step * self._panel_rows
                values = [vectors.load(vectors.floats, source, start + row) for row in self._first_rows]
                self._add(add, values, here, column, totals)

    def _inputs(self, tokens: int, rows: ir.Value, index: ir.Value, width: ir.Value) -> list[ir.Value]:
        vectors = self._vectors
        return [vectors.at(rows, self._builder.mul(vectors.load(LONG, index, i), width)) for i in range(tokens)]

    def _places(self, weights: ir.Value, strips: ir.Value, blocks: ir.Value, block: ir.Value) -> list[ir.Value]:
        """Where each vector finds a block. A panel that is short of strips repeats its first."""
        builder, size = self._builder, LONG(block_bytes(self._variant.format))
        start = self._vectors.at(weights, builder.mul(block, size))
        wanted = [LONG(row // STRIP_ROWS) for row in self._first_rows]
        held = [builder.select(builder.icmp_signed("<", strip, strips), strip, LONG(0)) for strip in wanted]
        return [self._vectors.at(start, builder.mul(strip, builder.mul(blocks, size))) for strip in held]

    def _prefetch(self, panel: ir.Value, block: ir.Value) -> None:
        """One block's share of a panel, in the order of its bytes: memory delivers one run faster than several."""
        share = self._variant.panel_block_bytes
        place = self._vectors.at(panel, self._builder.mul(block, LONG(share)))
        for line in range(0, share, _CACHE_LINE):
            self._vectors.prefetch(place, line)

    def _scales(self, places: Sequence[ir.Value], unit: ir.Value) -> list[ir.Value]:
        """The block's scales times `unit`, a float64."""
        builder, vectors, format = self._builder, self._vectors, self._variant.format
        start = block_bytes(format) - STRIP_ROWS
        scales = [
            vectors.scale_values(vectors.load(vectors.bytes, place, start + row % STRIP_ROWS), format)
            for place, row in zip(places, self._first_rows, strict=True)
        ]
        if not self._variant.fp8:
            return [builder.fmul(scale, vectors.spread(builder.fptrunc(unit, FLOAT))) for scale in scales]
        units = vectors.spread(unit)  # which can be beyond float32. Only blocks of zeros reach the limit.
        wide = [vectors.limited(builder.fmul(builder.fpext(scale, units.type), units), 64.0) for scale in scales]
        return [builder.fptrunc(scale, vectors.floats) for scale in wide]

    def _codes(self, places: Sequence[ir.Value]) -> Iterator[tuple[int, list[ir.Value]]]:
        """Each column of a block and the values of its codes, in the order of the sums."""
        vectors, by_bytes = self._vectors, self._variant.instructions.looks_up_bytes
        for word in range(self._variant.format.block // WORD_CODES):
            whole = [vectors.word_values(each) for each in self._words(places, word, 0)] if by_bytes else []
            for position in _ORDER:
                values = [each[position] for each in whole] or [
                    vectors.code_values(each, position % 2) for each in self._words(places, word, position // 2)
                ]
                yield WORD_CODES * word + position, values

    def _code_pairs(self, places: Sequence[ir.Value]) -> Iterator[tuple[int, list[ir.Value]]]:
        """Each pair of columns, and the values of its codes in bfloat16."""
        for word in range(self._variant.format.block // WORD_CODES):
            for position in range(_HALF_WORD):
                words = self._words(places, word, position // 2)
                yield _HALF_WORD * word + position, [self._vectors.code_pairs(each, position % 2) for each in words]

    def _words(self, places: Sequence[ir.Value], word: int, byte: int) -> list[ir.Value]:
        """From that byte on, which is cheaper than a shift. The block's scales keep such a load inside it."""
        return [
            self._vectors.load(self._vectors.ints, place, 4 * (word * STRIP_ROWS + row % STRIP_ROWS) + byte)
            for place, row in zip(places, self._first_rows, strict=True)
        ]

    def _weights(self, places: Sequence[ir.Value], scales: Sequence[ir.Value]) -> Iterator[tuple[int, list[ir.Value]]]:
        """`_codes` times the scales."""
        for column, codes in self._codes(places):
            values = list(map(self._builder.fmul, codes, scales))
            yield column, list(map(self._vectors.round_to_e4m3, values)) if self._variant.fp8 else values

    def _add(
        self, add: Callable[..., ir.Value], weights: Sequence[ir.Value], inputs: Sequence[ir.Value], column: int,
        totals: Sequence[Sequence[ir.Value]],
    ) -> None:  # fmt: skip
        for row, token_totals in zip(inputs, totals, strict=True):
            value = self._vectors.spread(self._vectors.load(FLOAT, row, column))
            for weight, total in zip(weights, token_totals, strict=True):
                self._builder.store(add(weight, value, self._builder.load(total)), total)

    def _variables(self, tokens: int) -> list[list[ir.Value]]:
        """[tokens, vectors] of zeros, which LLVM keeps in registers."""
        zero = self._vectors.floats(0.0)
        return [[cgutils.alloca_once_value(self._builder, zero) for _ in self._first_rows] for _ in range(tokens)]

    @contextmanager
    def _accumulators(self, tokens: int, acc: ir.Value, resume: bool) -> Iterator[list[list[ir.Value]]]:
        """Variables that go to `acc` at the end."""
        builder, vectors, totals = self._builder, self._vectors, self._variables(tokens)
        flat = list(enumerate(chain.from_iterable(totals)))
        for place, total in flat if resume else ():
            builder.store(vectors.load(vectors.floats, acc, place * vectors.lanes), total)
        yield totals
        for place, total in flat:
            vectors.store(builder.load(total), acc, place * vectors.lanes)
