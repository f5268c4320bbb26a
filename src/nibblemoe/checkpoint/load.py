"""From a checkpoint to a layer."""

from __future__ import annotations

import operator
import os

import torch

from nibblemoe.checkpoint.config import read_config
from nibblemoe.checkpoint.errors import CheckpointError, ranges
from nibblemoe.checkpoint.files import TensorFiles
from nibblemoe.checkpoint.layout import StoredLayer, check_layer, find_layer
from nibblemoe.checkpoint.names import names_by_layer
from nibblemoe.checkpoint.read import read_expert
from nibblemoe.checkpoint.source import open_source
from nibblemoe.formats.spec import Format, format_named
from nibblemoe.layers.experts import Fp4Experts, stream_experts


def load_experts(
    checkpoint: str | os.PathLike[str],
    layer: int,
    device: torch.device | str | int = "cpu",
    *,
    quantize: str | None = None,
    precision: str = "w4a16",
    batch_invariant: bool = False,
    revision: str | None = None,
) -> Fp4Experts:
    """Load the routed experts of one layer, with the activation, clamp and weighting of the model's family.

    Only that layer's tensors are read, one expert at a time, and only the files that hold them are downloaded.

    Args:
        checkpoint: A folder with config.json and safetensors files, or a hub id such as "owner/name".
        layer: The layer's number in the tensors' names; dense layers count too.
        device: Where the layer will run.
        quantize: "nvfp4" or "mxfp4", to round 16-bit or float32 experts as they are read. Experts that are already
            in that format are used as stored; those in the other format are an error.
        precision: As for `Fp4Experts`.
        batch_invariant: As for `Fp4Experts`.
        revision: A branch, tag or commit of a hub repository.

    Raises:
        CheckpointError: The layer's tensors or the config are missing, damaged or not understood.
    """
    if isinstance(layer, bool) or not hasattr(layer, "__index__"):
        raise TypeError(f"layer must be an integer, got {layer!r}")
    layer = operator.index(layer)
    try:
        wanted = None if quantize is None else format_named(quantize)
    except ValueError as error:
        raise ValueError(f"quantize names a format, and {error}") from None

    source = open_source(checkpoint, revision)
    config, files = read_config(source), TensorFiles(source)
    names = names_by_layer(files.file_of)
    if layer not in names:
        others = f"the layers with experts are {ranges(names)}" if names else "nor has any other layer"
        raise CheckpointError(f"{source.where(files.listing)}: layer {layer} has no routed experts; {others}")
    stored = find_layer(files, layer, names[layer])
    layout = check_layer(stored, config)
    format = _format_to_load(stored, wanted)
    if layout.hidden % format.block or layout.inner % format.block:
        raise stored.sample.error(
            f"cannot be quantised to {format.name}: H={layout.hidden} and I={layout.inner} must be multiples of "
            f"{format.block}"
        )
    return stream_experts(
        lambda expert: read_expert(layout, expert, format.name),
        layout.experts,
        torch.device(device),
        activation=config.activation.name,
        limit=config.activation.limit,
        alpha=config.activation.alpha,
        weight_on_input=config.family.weight_on_input,
        precision=precision,
        batch_invariant=batch_invariant,
    )


def _format_to_load(layer: StoredLayer, wanted: Format | None) -> Format:
    format = layer.dialect.format or wanted
    if format is None:
        raise layer.sample.error(
            f"layer {layer.index} has no FP4 experts: they are unquantised {layer.sample.dtype}; "
            'pass quantize="nvfp4" or "mxfp4" to round them on load'
        )
    if wanted not in (None, format):
        raise layer.sample.error(
            f"layer {layer.index} is already {layer.dialect}, and is not rounded a second time; leave quantize out"
        )
    return format
