"""A linear layer in bfloat16 on many tokens, where the processor multiplies such values in pairs.

It is the FP4 GEMM's inner loop with the roles swapped: the tokens are laid out as its tiles, and the rows of weights
pass by as its tokens do, from where they lie. As in PyTorch on these processors, subnormal values count as 0.
"""

from collections.abc import Callable

from nibblemoe.formats import NVFP4
from nibblemoe.kernels.cpu import panel
from nibblemoe.kernels.cpu.decode.jobs import PairedProduct, Tiling
from nibblemoe.kernels.cpu.decode.values import read
from nibblemoe.kernels.cpu.instructions import InstructionSet, Variant
from nibblemoe.kernels.cpu.jit import as_bytes, as_shorts, at, present, take_task
from nibblemoe.kernels.cpu.jobs import THREAD_FLOATS, TILE_FLOATS
from nibblemoe.kernels.cpu.operands import bfloat16_bits

_LINES = 80  # that are turned at once: an odd number of cache lines, so that the tokens fall in different sets


def tile(thread: int, end: int, address: list[Tiling]) -> None:
    """A task is one panel. The last token stands in for those that it lacks."""
    job = address[0]
    rounded, width = at(job.scratch, thread * THREAD_FLOATS), job.panel_tokens
    while True:
        first = take_task(address) * width
        if first >= job.tokens:
            return
        for start in range(0, job.lines, _LINES):
            lines = min(_LINES, job.lines - start)
            for place in range(width):
                source = at(job.x, 2 * (min(first + place, job.tokens - 1) * job.lines + start))
                halves = as_shorts(at(rounded, place * _LINES))
                for column in range(2 * lines):
                    halves[column] = bfloat16_bits(source[column]) >> 16
            for line in range(lines):
                target = at(job.tiles, first * job.lines + (start + line) * width)
                for place in range(width):
                    target[place] = rounded[place * _LINES + line]


def multiply(instructions: InstructionSet) -> Callable[..., None]:
    name, width = Variant(instructions, NVFP4, fp8=False).name, instructions.panel_rows

    def multiply(thread: int, end: int, address: list[PairedProduct]) -> None:
        job = address[0]
        acc = at(job.scratch, thread * THREAD_FLOATS)
        while True:
            task = take_task(address)
            if task >= job.tasks:
                return
            first = task * job.rows // job.tasks
            rows = (task + 1) * job.rows // job.tasks - first
            for token in range(0, job.tokens, width):
                for place in range(rows * width):
                    acc[place] = 0
                for line in range(0, job.lines, TILE_FLOATS // width):
                    lines = min(TILE_FLOATS // width, job.lines - line)
                    own, weights = at(job.tiles, token * job.lines + line * width), at(job.weights, line)
                    ahead, size = as_bytes(at(own, lines * width)), 4 * lines * width
                    index = at(job.row_numbers, first)
                    panel.multiply(name, (True,), (own, lines, ahead, size, weights, job.lines, index, rows, acc))
                for row in range(rows if present(job.bias.address) else 0):
                    for place in range(width):
                        acc[row * width + place] += read(job.bias, first + row)
                for place in range(min(width, job.tokens - token)):
                    out = at(job.out, (token + place) * job.rows + first)
                    for row in range(rows):
                        out[row] = acc[row * width + place]

    return multiply
