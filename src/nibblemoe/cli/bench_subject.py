"""The layer that `bench` and `tune` run: random weights of some shape, or one layer of a checkpoint."""

import os
from dataclasses import dataclass, replace
from typing import Any

import torch
import typer

from nibblemoe.checkpoint import load_experts
from nibblemoe.checkpoint.io import open_source, open_tensors
from nibblemoe.checkpoint.layout import find_layer
from nibblemoe.checkpoint.models.config import ModelConfig
from nibblemoe.checkpoint.models.names import names_by_layer
from nibblemoe.checkpoint.schemes import UNQUANTIZED, Fp8Scheme, Scheme
from nibblemoe.layers.experts import Fp4Experts
from nibblemoe.measure.inputs import random_weights
from nibblemoe.measure.shapes import SHAPES, Shape


@dataclass(frozen=True)
class Subject:
    name: str
    shape: Shape
    layer: Fp4Experts
    arguments: dict[str, Any] | None = None  # the weights as they were before the layer packed them


def random_subject(name: str, shape: Shape, device: torch.device, seed: int, **options: Any) -> Subject:
    check_memory(2 * shape.layer_bytes, device, "this layer and the reference's copy of it")
    arguments = random_weights(shape, device, seed).arguments()
    return Subject(name, shape, Fp4Experts(**arguments, **options), arguments)


def checkpoint_subject(
    checkpoint: str,
    index: int | None,
    device: torch.device,
    *,
    revision: str | None,
    format: str | None,
    top_k: int | None,
    **options: Any,
) -> Subject:
    """Layer `index`, or the first that can be loaded. 16-bit experts are quantised to `format`, or else to NVFP4."""
    source = open_source(checkpoint, revision)
    config, files = ModelConfig(source), open_tensors(source, download=False)
    names = names_by_layer(files.file_of)

    def scheme(index: int) -> Scheme:
        return find_layer(files, index, names[index], config.quantization).scheme

    if index is None:
        index = next((each for each in names if not isinstance(scheme(each), Fp8Scheme)), min(names, default=0))
    unquantised = index in names and scheme(index) is UNQUANTIZED
    quantize = format or ("nvfp4" if unquantised else None)
    layer = load_experts(checkpoint, index, device, quantize=quantize, revision=revision, **options)
    keys = layer.state_dict().keys()
    shape = Shape(
        layer.hidden_size,
        layer.inner_size,
        layer.num_experts,
        top_k or _configured_top_k(config, index),
        layer.format,
        layer.activation,
        biases=any(key.endswith(".bias") for key in keys),
        gated="gate.codes" in keys,
    )
    name = f"{checkpoint}, layer {index}" + ", quantised on load" * unquantised
    return Subject(name, shape, layer)


def _configured_top_k(config: ModelConfig, layer: int) -> int:
    if (claim := config.describe(layer=layer).top_k) is None:
        raise ValueError(f"{config.where} does not say how many experts a token uses; pass --top-k")
    return claim.value


def check_memory(size: int, device: torch.device, what: str) -> None:
    """Refuse what cannot fit. On the CPU the system would otherwise kill the process without a word."""
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    elif hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        return  # Windows refuses the allocation itself
    if size > memory:
        raise ValueError(f"{what} need {size / 1e9:.1f} GB, and {device} has {memory / 1e9:.1f} GB")


def numbers(text: str, option: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and 0 < int(part) < 2**31 for part in parts):
        raise typer.BadParameter(f"expected positive whole numbers between commas, got {text!r}", param_hint=option)
    return [int(part) for part in parts]


def refuse(reason: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise typer.BadParameter(f"this option {reason}", param_hint=f"--{name}")


def named_shape(text: str, changes: dict[str, Any]) -> tuple[str, Shape]:
    changes = {name: value for name, value in changes.items() if value is not None}
    if text.lower() in SHAPES:
        return f"{text.lower()}, random weights", replace(SHAPES[text.lower()], **changes)
    if text.count(",") != 3:
        message = f"{text!r} is neither HIDDEN,INNER,EXPERTS,TOP_K nor one of {', '.join(SHAPES)}"
        raise typer.BadParameter(message, param_hint="--shape")
    sizes: dict[str, Any] = dict(zip(("hidden", "inner", "experts", "top_k"), numbers(text, "--shape"), strict=True))
    return "random weights", Shape(**(sizes | changes))
