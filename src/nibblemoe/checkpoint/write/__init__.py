"""Writes FP4 checkpoints in other tools' own layouts.

convert    a 16-bit checkpoint to an FP4 one
plan       which tensors that rounds, copies and renames, from the headers alone
steps      the work on one tensor, or on the matrices that share a global scale
encoding   one weight as a dialect's tensors
declare    the settings by which engines know a dialect
shard      a safetensors file that is filled a piece at a time
folder     a folder that appears whole or not at all
"""

from nibblemoe.checkpoint.write.convert import quantize_checkpoint

__all__ = ["quantize_checkpoint"]
