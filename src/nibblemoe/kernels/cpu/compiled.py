"""The compiled functions that one kind of layer needs."""

from collections.abc import Callable
from functools import cache
from typing import Any

from nibblemoe.kernels.cpu import operands, panel, products
from nibblemoe.kernels.cpu.instructions import Variant
from nibblemoe.kernels.cpu.native import Compiled, compile_function


class Kernel:
    def __init__(self, variant: Variant, precision: str):
        self.variant, self.precision = variant, precision
        self.panel = _panel(variant)
        self.route = _shared(products.route)
        self.product = _shared(products.product)
        if precision != "w4a16":
            self.round_rows = _shared(operands.round_rows)
        elif variant.bfloat16:
            self.has_tiny_value = _shared(operands.has_tiny_value)
        if variant.fp8:
            self.survey = _shared(operands.survey)


@cache
def _panel(variant: Variant) -> Compiled:
    return compile_function(panel.product(variant), variant.name)


@cache
def _shared(function: Callable[..., Any]) -> Compiled:
    return compile_function(function)
