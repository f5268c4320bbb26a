"""Plain PyTorch definitions of what the kernels compute. They share no code with the kernels."""

from nibblemoe.reference.experts import fp4_experts
from nibblemoe.reference.linear import fp4_grouped_linear, fp4_linear

__all__ = ["fp4_experts", "fp4_grouped_linear", "fp4_linear"]
