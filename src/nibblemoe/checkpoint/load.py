"""From a checkpoint to a layer."""

from __future__ import annotations

import operator
import os
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import overload

import torch

from nibblemoe.checkpoint.errors import CheckpointError, ranges
from nibblemoe.checkpoint.groups import Group, read_groups
from nibblemoe.checkpoint.io import CONFIG, Folder, open_source, open_tensors
from nibblemoe.checkpoint.io.bulk import batch_size
from nibblemoe.checkpoint.layout import Layout, check_layer, find_layer, unquantized
from nibblemoe.checkpoint.linear import find_linears
from nibblemoe.checkpoint.models.config import ModelConfig
from nibblemoe.checkpoint.models.names import names_by_layer
from nibblemoe.checkpoint.schemes import Fp4Scheme, Fp8Scheme, Quantization
from nibblemoe.formats.spec import FORMATS, Format, format_named
from nibblemoe.layers.checks import check_options
from nibblemoe.layers.experts import Fp4Experts
from nibblemoe.layers.protocol import Experts, Whole
from nibblemoe.layers.shard import ExpertsShard, stream_layer, stream_shard
from nibblemoe.layers.share import ShardArgument, Share
from nibblemoe.quantization.weights import check_method

DENSE_FORMATS = ("fp8", "nvfp4")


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
) -> Experts:
    """Load the routed experts of one layer, with the activation, clamp and weighting of the model's family.

    Only that layer's tensors are read, a few experts at a time, and only the files that hold them are downloaded. A
    layer that an FP4 checkpoint leaves in FP8 or 16 bits runs as stored, as a module that is called like `Fp4Experts`.

    Args:
        checkpoint: A folder with config.json and safetensors files, or a hub id such as "owner/name".
        layer: The layer's number in the tensors' names; dense layers count too.
        device: Where the layer will run.
        quantize: "nvfp4" or "mxfp4", to round FP8 or wider experts as they are read. Experts that are already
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
    layer = operator.index(layer)
    config, files = ModelConfig(source).describe(layer=layer), open_tensors(source)
    names = names_by_layer(files.file_of)
    if layer not in names:
        others = f"the layers with experts are {ranges(names)}" if names else "nor has any other layer"
        raise files.error(f"layer {layer} has no routed experts; {others}")
    if config.family.normed:
        cause = f"each {config.name} expert ends in a norm, which Fp4Experts lacks; use load_model"
        raise CheckpointError(f"{source.where(CONFIG)}: {cause}")
    layout = check_layer(find_layer(files, layer, config.for_text(names[layer]), config.quantization), config)
    if not options.quantize and not isinstance(layout.scheme, Fp4Scheme) and not holds_fp4(source, config.quantization):
        raise layout.sample.error(f"layer {layer} has no FP4 experts: {unquantized(layout.sample)}")
    experts = build_layer(layout, torch.device(device), options, packed_size(layout, options))
    source.check_unchanged()
    return experts


@dataclass(frozen=True)
class LoadOptions:
    """The keywords that both loaders share."""

    quantize: Format | None
    method: str
    precision: str
    batch_invariant: bool
    share: Share | None
    dense: str | None = None  # what `load_model` rounds the other linear layers to

    @staticmethod
    def checked(
        *,
        quantize: str | None,
        method: str,
        precision: str,
        batch_invariant: bool,
        shard: ShardArgument | None,
        dense: str | None = None,
    ) -> LoadOptions:
        """Refuses a bad value before any file is opened."""
        try:
            format = None if quantize is None else format_named(quantize)
        except ValueError as error:
            raise ValueError(f"quantize names a format, and {error}") from None
        if dense is not None and dense not in DENSE_FORMATS:
            raise ValueError(f"dense must be {' or '.join(map(repr, DENSE_FORMATS))}, or None, got {dense!r}")
        check_method(method)
        check_options(precision, {"batch_invariant": batch_invariant})
        share = None if shard is None else Share.parse(shard)
        return LoadOptions(format, method, precision, batch_invariant, share, dense)


def holds_fp4(source: Folder, settings: Quantization) -> bool:
    """Whether any weights of the checkpoint are FP4. Only headers are fetched, and no more of them than it takes."""
    files = open_tensors(source, download=False)
    layers = names_by_layer(files.file_of)
    if any(isinstance(find_layer(files, *layer, settings).scheme, Fp4Scheme) for layer in layers.items()):
        return True
    others = files.file_of.keys() - set(chain.from_iterable(layers.values()))
    return any(isinstance(each.scheme, Fp4Scheme) for each in find_linears(files, sorted(others), settings).values())


def whole_layer(layout: Layout, options: LoadOptions) -> Whole:
    """What `build_layer` will make of it."""
    if options.quantize or isinstance(layout.scheme, Fp4Scheme):
        format = layout.fp4_format(options.quantize).name
    else:
        format = "fp8" if isinstance(layout.scheme, Fp8Scheme) else layout.sample.dtype.lower()
    family = layout.config.family
    keywords = family.function | {"precision": options.precision, "batch_invariant": options.batch_invariant}
    return Whole(format, layout.experts, layout.hidden, layout.inner, family.gated, keywords)


def packed_size(layout: Layout, options: LoadOptions) -> int:
    """About the bytes that the whole layer takes once it is built."""
    if (whole := whole_layer(layout, options)).format not in FORMATS:
        return sum(entry.nbytes for entry in layout.names.values())
    weights = whole.experts * whole.hidden * whole.inner * (2 + whole.gated)
    return weights // 2 + weights // FORMATS[whole.format].block


def build_layer(
    layout: Layout, device: torch.device, options: LoadOptions, total: int, widest: torch.dtype | None = None
) -> Experts:
    """The layer is part of `total` bytes of weights. Float32 weights that stay unpacked are cast to `widest`."""
    whole, share = whole_layer(layout, options), options.share or Share()
    packed = partial(Group.packed, format=whole.format, method=options.method)
    take = packed if whole.format in FORMATS else partial(Group.unpacked, widest=widest)
    size = batch_size(total // (share.expert.size * share.tensor.size), device)
    with closing(read_groups(layout, device, size, take, *share.ranges(whole))) as parts:
        if options.share is None:
            return stream_layer(parts, whole, device)
        return stream_shard(parts, whole, share, device)
