"""The compiled functions that one kind of layer needs."""

from collections.abc import Callable
from functools import cache
from typing import Any

from nibblemoe.formats.spec import FORMATS
from nibblemoe.kernels.cpu import gemm, operands, panel, unquantized
from nibblemoe.kernels.cpu.instructions import InstructionSet, Variant
from nibblemoe.kernels.cpu.jit import Compiled, compile_function, processor_features

__all__ = ["Kernel", "bf16_gemv_kernel", "processor_features"]


class Kernel:
    def __init__(self, instructions: InstructionSet, format: str, precision: str):
        variant = Variant(instructions, FORMATS[format], precision == "w4a8")
        self.variant, self.precision = variant, precision
        self.panel = _panel(variant)
        self.route = _shared(gemm.route)
        self.multiply = _shared(gemm.multiply)
        if precision != "w4a16":
            self.round_rows = _shared(operands.round_rows)
        elif variant.bfloat16:
            self.pair_up = _shared(operands.pair_up)
        if variant.fp8:
            self.survey = _shared(operands.survey)


def bf16_gemv_kernel(instructions: InstructionSet) -> Compiled:
    """LLVM vectorises it by itself, for whatever the processor has."""
    return _shared(unquantized.bf16_gemv)


@cache
def _panel(variant: Variant) -> Compiled:
    return compile_function(panel.gemm(variant), variant.name)


@cache
def _shared(function: Callable[..., Any]) -> Compiled:
    return compile_function(function)
