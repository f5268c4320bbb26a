"""From a checkpoint to a layer."""

from __future__ import annotations

import operator
import os
from dataclasses import dataclass
from functools import partial
from typing import overload

import torch

from nibblemoe.checkpoint.errors import ranges
from nibblemoe.checkpoint.io import open_source, open_tensors
from nibblemoe.checkpoint.layout import Layout, check_layer, find_layer
from nibblemoe.checkpoint.models.config import ModelConfig
from nibblemoe.checkpoint.models.names import names_by_layer
from nibblemoe.checkpoint.read import read_expert
from nibblemoe.formats.spec import Format, format_named
from nibblemoe.layers.checks import check_options
from nibblemoe.layers.experts import Fp4Experts, stream_experts
from nibblemoe.layers.shard import ExpertsShard, Whole, stream_shard
from nibblemoe.layers.share import ShardArgument, Share
from nibblemoe.quantization.weights import check_method


@overload
def load_experts(
    checkpoint: str | os.PathLike[str],
    layer: int,
    device: torch.device | str | int = ...,
    *,
    quantize: str | None = ...,
    method: str = ...,
    precision: str = ...,
    batch_invariant: bool = ...,
    shard: None = ...,
    revision: str | None = ...,
) -> Fp4Experts: ...
@overload
def load_experts(
    checkpoint: str | os.PathLike[str],
    layer: int,
    device: torch.device | str | int = ...,
    *,
    quantize: str | None = ...,
    method: str = ...,
    precision: str = ...,
    batch_invariant: bool = ...,
    shard: ShardArgument,
    revision: str | None = ...,
) -> ExpertsShard: ...
def load_experts(
    checkpoint: str | os.PathLike[str],
    layer: int,
    device: torch.device | str | int = "cpu",
    *,
    quantize: str | None = None,
    method: str = "nearest",
    precision: str = "w4a16",
    batch_invariant: bool = False,
    shard: ShardArgument | None = None,
    revision: str | None = None,
) -> Fp4Experts | ExpertsShard:
    """Load the routed experts of one layer, with the activation, clamp and weighting of the model's family.

    Only that layer's tensors are read, one expert at a time, and only the files that hold them are downloaded.

    Args:
        checkpoint: A folder with config.json and safetensors files, or a hub id such as "owner/name".
        layer: The layer's number in the tensors' names; dense layers count too.
        device: Where the layer will run.
        quantize: "nvfp4" or "mxfp4", to round 16-bit or float32 experts as they are read. Experts that are already
            in that format are used as stored; those in the other format are an error.
        method: How `quantize` chooses scales, as for `nibblemoe.quantize`.
        precision: As for `Fp4Experts`.
        batch_invariant: As for `Fp4Experts`.
        shard: ("expert" or "tensor", rank, size), or a list of one of each, to read only that share of the layer.
            The result is an `ExpertsShard`; the outputs of all the ranks' shards sum to the layer's.
        revision: A branch, tag or commit of a hub repository.

    Raises:
        CheckpointError: The layer's tensors or the config are missing, damaged or not understood.
    """
    if isinstance(layer, bool) or not hasattr(layer, "__index__"):
        raise TypeError(f"layer must be an integer, got {layer!r}")
    options = LoadOptions.checked(
        quantize=quantize, method=method, precision=precision, batch_invariant=batch_invariant, shard=shard
    )
    source = open_source(checkpoint, revision)
    config, files = ModelConfig(source).describe(), open_tensors(source)
    layer, names = operator.index(layer), names_by_layer(files.file_of)
    if layer not in names:
        others = f"the layers with experts are {ranges(names)}" if names else "nor has any other layer"
        raise files.error(f"layer {layer} has no routed experts; {others}")
    layout = check_layer(find_layer(files, layer, names[layer], config.quantization), config)
    return build_layer(layout, torch.device(device), options)


@dataclass(frozen=True)
class LoadOptions:
    """The keywords that both loaders share."""

    quantize: Format | None
    method: str
    precision: str
    batch_invariant: bool
    share: Share | None

    @staticmethod
    def checked(
        *, quantize: str | None, method: str, precision: str, batch_invariant: bool, shard: ShardArgument | None
    ) -> LoadOptions:
        """Refuses a bad value before any file is opened."""
        try:
            format = None if quantize is None else format_named(quantize)
        except ValueError as error:
            raise ValueError(f"quantize names a format, and {error}") from None
        check_method(method)
        check_options(precision, {"batch_invariant": batch_invariant})
        return LoadOptions(format, method, precision, batch_invariant, None if shard is None else Share.parse(shard))


def build_layer(layout: Layout, device: torch.device, options: LoadOptions) -> Fp4Experts | ExpertsShard:
    format, family = layout.fp4_format(options.quantize), layout.config.family
    keywords = family.function | {"precision": options.precision, "batch_invariant": options.batch_invariant}
    read = partial(read_expert, layout, format=format.name, method=options.method)
    if options.share is None:
        return stream_experts(read, layout.experts, device, **keywords)
    whole = Whole(format.name, layout.experts, layout.hidden, layout.inner, family.gated, keywords)
    return stream_shard(read, whole, options.share, device)
