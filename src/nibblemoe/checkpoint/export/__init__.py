"""Writes FP4 checkpoints in other tools' own layouts.

convert    a 16-bit or FP8 checkpoint to an FP4 one
plan       which tensors that rounds, copies and renames, from the headers alone
keep       which of them a caller's patterns leave as they are
merge      the source with an adapter merged into it
steps      the work on one tensor, or on the matrices that share a global scale
rounder    where their FP4 values come from; `calibrator` is what a calibration offers in its place
fields     weights in memory as tensors to write, for `save_pretrained`
fp8        an FP8 matrix in each dialect
engines    the names that other engines look for, and what they refuse
"""

from nibblemoe.checkpoint.export.convert import quantize_checkpoint

__all__ = ["quantize_checkpoint"]
