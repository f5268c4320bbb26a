"""Exact and fast 4-bit mixture-of-experts inference for PyTorch."""

from nibblemoe import reference
from nibblemoe.formats import Fp4Tensor, quantize

__version__ = "0.1.0"
__all__ = ["Fp4Tensor", "quantize", "reference"]
