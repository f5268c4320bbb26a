"""Modules that own packed weights."""

from nibblemoe.layers.experts import Fp4Experts
from nibblemoe.layers.linear import Fp4GroupedLinear, Fp4Linear

__all__ = ["Fp4Experts", "Fp4GroupedLinear", "Fp4Linear"]
