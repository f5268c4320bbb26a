"""Reads safetensors and GGUF checkpoints, turning each exporter's names and scale conventions into ours.

io       files, from a folder or the hub, as one table of tensors
models   what config.json and the tensors' names say about the routed experts
schemes  how a weight is encoded, with `declare` for how a config says so
layout   one layer's tensors, checked from the headers alone
read     one matrix's tensors, checked and in canonical form
linear   the same for a quantised dense layer or table, with `mlx` for what MLX does to dense tensors
groups   many experts at a time, read ahead to their device; `dense` does that for the other tensors
load     from a checkpoint to a layer
report   what `inspect` finds
export   new checkpoints, in other tools' layouts
"""

from nibblemoe.checkpoint.errors import CheckpointError
from nibblemoe.checkpoint.load import load_experts

__all__ = ["CheckpointError", "load_experts"]
