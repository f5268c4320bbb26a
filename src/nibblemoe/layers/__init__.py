"""Modules that own packed weights."""

from nibblemoe.layers.experts import Fp4Experts

__all__ = ["Fp4Experts"]
