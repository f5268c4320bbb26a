"""Writes FP4 checkpoints in other tools' own layouts.

convert    a 16-bit checkpoint to an FP4 one
plan       which tensors that rounds, copies and renames, from the headers alone
steps      the work on one tensor, or on the matrices that share a global scale
"""

from nibblemoe.checkpoint.export.convert import quantize_checkpoint

__all__ = ["quantize_checkpoint"]
