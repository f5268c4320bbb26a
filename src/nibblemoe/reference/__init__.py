"""Plain PyTorch definitions of what the kernels compute. They share no code with the kernels."""

from nibblemoe.reference.experts import fp4_experts

__all__ = ["fp4_experts"]
