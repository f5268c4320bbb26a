"""Reads safetensors checkpoints, turning each exporter's names and scale conventions into ours.

source     a folder or a hub repository, as named files
files      the safetensors files as one table of tensors
config     config.json, with `families` for what a model_type implies
names      which tensors are routed experts, with `dialects` for how a weight is encoded
layout     one layer's tensors, checked from the headers alone
read       one expert's tensors, checked and in canonical form
linear     the same for a quantised dense layer
write      new checkpoints, in other tools' layouts
"""

from nibblemoe.checkpoint.errors import CheckpointError
from nibblemoe.checkpoint.load import load_experts

__all__ = ["CheckpointError", "load_experts"]
