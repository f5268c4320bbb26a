"""The compiled functions that one kind of layer needs."""

from collections.abc import Callable
from functools import cache
from typing import Any

from nibblemoe.formats.spec import FORMATS
from nibblemoe.kernels.cpu import gemm as products
from nibblemoe.kernels.cpu import operands, panel
from nibblemoe.kernels.cpu import unquantized as dense
from nibblemoe.kernels.cpu.instructions import InstructionSet, Variant
from nibblemoe.kernels.cpu.jit import Compiled, compile_function, processor_features

__all__ = ["Kernel", "dense_kernel", "processor_features"]


class Kernel:
    def __init__(self, instructions: InstructionSet, format: str, precision: str):
        variant = Variant(instructions, FORMATS[format], precision == "w4a8")
        self.variant, self.precision = variant, precision
        self.panel = _panel(variant)
        self.route = _shared(products.route)
        self.multiply = _shared(products.multiply)
        if precision != "w4a16":
            self.round_rows = _shared(operands.round_rows)
        elif variant.bfloat16:
            self.pair_up = _shared(operands.pair_up)
        if variant.fp8:
            self.survey = _shared(operands.survey)


def dense_kernel(instructions: InstructionSet) -> Compiled:
    """LLVM vectorises it by itself, for whatever the processor has."""
    return _shared(dense.row_product)


@cache
def _panel(variant: Variant) -> Compiled:
    return compile_function(panel.product(variant), variant.name)


@cache
def _shared(function: Callable[..., Any]) -> Compiled:
    return compile_function(function)
