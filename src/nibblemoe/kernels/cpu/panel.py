"""One panel of one matrix times one run of tokens. Only this function is compiled for each instruction set."""

import itertools
import math
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nibblemoe.kernels.cpu.instructions import VARIANTS, Variant
from nibblemoe.kernels.cpu.jit import at, inner
from nibblemoe.kernels.cpu.jobs import TILE_FLOATS, Bytes, Floats, Longs
from nibblemoe.kernels.cpu.loops import Loops


def gemm(variant: Variant) -> Callable[..., None]:
    instructions, block = variant.instructions, variant.format.block
    panel_rows, streamed, has_amx = instructions.panel_rows, instructions.streamed, instructions.amx
    panel_block_bytes = variant.panel_block_bytes
    has_bfloat16, by_block_tokens = variant.bfloat16, variant.by_block_tokens
    name = variant.name  # Numba's cache wants a function closed over plain values

    def panel(
        weights: Bytes, strips: int, blocks: int, unit: float, ahead: Bytes, inputs: Floats, bfloat16_inputs: Floats,
        paired: int, by_block: int, index: Longs, tokens: int, tile: Floats, acc: Floats,
    ) -> None:  # fmt: skip
        """acc [tokens, panel rows] = inputs[index] times the weights times `unit`. `ahead` is the next panel."""
        halved = has_bfloat16 and paired != 0  # whether to multiply in bfloat16
        if has_amx:
            halved &= by_block != 0 and tokens > streamed
        if tokens <= streamed:
            quick = by_block != 0 and tokens <= by_block_tokens
            while True:
                halved &= quick
                rows = bfloat16_inputs if halved else inputs
                _stream(name, (quick, halved, tokens), (weights, strips, blocks, unit, ahead, rows, index, acc))
                if not quick or _finite(acc, tokens * panel_rows):
                    return
                quick = False  # a block's sum can overflow before a small scale has brought it back
        first = 0  # the next block
        while first < blocks:
            if first == 0:
                for place in range(tokens * panel_rows):
                    acc[place] = 0
            lines = block >> halved  # that one block takes in the tile
            count = min(TILE_FLOATS // panel_rows // lines, blocks - first)
            if not _dequantize(name, (halved,), (weights, strips, blocks, unit, first, count, tile)):
                halved, first = False, 0  # start again in float32
                continue
            rows = at(bfloat16_inputs if halved else inputs, first * lines)
            fetch, size = at(ahead, first * panel_block_bytes), count * panel_block_bytes
            multiply(name, (halved,), (tile, count * lines, fetch, size, rows, blocks * lines, index, tokens, acc))
            first += count

    return panel


@inner
def _finite(values: Floats, size: int) -> bool:
    finite = True
    for i in range(size):
        finite &= abs(values[i]) < math.inf
    return finite


def _intrinsic(loop: Callable[..., Any], cases: Callable[[Variant], Iterable[tuple[int, ...]]]) -> Any:
    """A method of `Loops` for compiled code: it is written out for each case of its Python arguments."""

    def typed(typing: Any, name: Any, case: Any, arguments: Any) -> Any:
        variant = VARIANTS[name.literal_value]

        def emit(context: Any, builder: ir.IRBuilder, _: Any, given: Any) -> ir.Value:
            chosen, values = (cgutils.unpack_tuple(builder, part) for part in given[1:])
            result = cgutils.alloca_once_value(builder, cgutils.true_bit)
            for constants in cases(variant):
                equal = [builder.icmp_signed("==", a, a.type(int(b))) for a, b in zip(chosen, constants, strict=True)]
                with builder.if_then(reduce(builder.and_, equal)):
                    if (returned := loop(Loops(builder, variant), *constants, *values)) is not None:
                        builder.store(returned, result)
            return builder.load(result)

        return types.boolean(name, case, arguments), emit

    return intrinsic(prefer_literal=True)(typed)


def _streams(variant: Variant) -> list[tuple[bool, bool, int]]:
    ordered = [(False, False, tokens + 1) for tokens in range(variant.instructions.streamed)]
    halvings = [False] if variant.instructions.amx else _halvings(variant)
    return [*ordered, *itertools.product([True], halvings, range(1, variant.by_block_tokens + 1))]


def _halvings(variant: Variant) -> list[bool]:
    return [False, True] if variant.bfloat16 else [False]


_stream = _intrinsic(Loops.stream, _streams)
_dequantize = _intrinsic(Loops.dequantize, lambda variant: zip(_halvings(variant)))
multiply = _intrinsic(Loops.multiply, lambda variant: zip(_halvings(variant)))
