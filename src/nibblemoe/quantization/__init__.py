"""From floating-point weights to FP4: plain rounding, and a search for each block's scale."""

from nibblemoe.quantization.weights import quantize

__all__ = ["quantize"]
