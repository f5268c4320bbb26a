"""The compiled functions that one kind of layer needs."""

from collections.abc import Callable
from functools import cache
from typing import Any

from nibblemoe.formats.spec import FORMATS
from nibblemoe.kernels.cpu import gemm, integers, operands, panel, records, team
from nibblemoe.kernels.cpu.decode import attention, deltanet, dense, paired, routing, rows, tiles
from nibblemoe.kernels.cpu.instructions import INSTRUCTION_SETS, SPLIT, InstructionSet, Variant
from nibblemoe.kernels.cpu.jit import Compiled, compile_function, processor_features

__all__ = ["Kernel", "block_kernel", "chosen", "processor_features"]
_BLOCK_MODULES = {
    each.__name__.rpartition(".")[2]: each for each in (attention, deltanet, dense, paired, routing, rows, team, tiles)
}


class Kernel:
    def __init__(self, instructions: InstructionSet, format: str, precision: str):
        parts = {"w4i8": 1, SPLIT: 3}.get(precision, 0)
        if parts and instructions.name == "avx512":
            instructions = INSTRUCTION_SETS["avx2"]  # with 16 lanes, the integer loops need VNNI
        variant = Variant(instructions, FORMATS[format], precision == "w4a8", parts)
        self.variant, self.precision = variant, precision
        self.panel = written(integers.gemm if parts else panel.gemm, variant)
        self.route = _shared(gemm.route)
        self.multiply = _shared(gemm.multiply)
        if parts:
            self.write_records = written(records.writer, parts)
        elif precision != "w4a16":
            self.round_rows = _shared(operands.round_rows)
        elif variant.bfloat16:
            self.pair_up = _shared(operands.pair_up)
        if variant.fp8:
            self.survey = _shared(operands.survey)


def chosen(instructions: InstructionSet) -> InstructionSet:
    return instructions


def block_kernel(instructions: InstructionSet, name: str) -> Compiled:
    """`name` is a module and its function. Most are left for LLVM to vectorise."""
    module, function = name.split(".")
    found = getattr(_BLOCK_MODULES[module], function)
    return written(found, instructions) if module == "tiles" or found is paired.multiply else _shared(found)


@cache
def written(write: Callable[[Any], Callable[..., Any]], case: Variant | InstructionSet | int) -> Compiled:
    return compile_function(write(case), str(case) if isinstance(case, int) else case.name)


@cache
def _shared(function: Callable[..., Any]) -> Compiled:
    return compile_function(function)
