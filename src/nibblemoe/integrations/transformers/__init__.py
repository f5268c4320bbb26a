"""Whole models, through transformers. This file alone can be imported without it.

configs     the checkpoint's configs as transformers' own, with `corrections` for its older releases
skeleton    the config's language model on the meta device
naming      the model's name for a tensor in the files
inventory   what becomes of every tensor in the files, settled from the headers
survey      what `load_model` checks, for `inspect`
experts     what a family's experts compute, and the module that takes their place
linears     the modules that take the place of quantised linear layers
cpu_linear  a faster step for the other linear layers on the CPU
placement   which device each module goes to
load        fills the skeleton
upgrade     state dicts of 0.1.0
save        what `save_pretrained` writes
_private    the names that transformers does not promise to keep
decode      the decoders, and the choice among them; `step` is what a graph captures
"""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from nibblemoe.checkpoint.load import LoadOptions
from nibblemoe.checkpoint.models.config import ModelConfig, Probe
from nibblemoe.layers.share import ShardArgument
from nibblemoe.ops.checks import FLOATS

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from nibblemoe.integrations.transformers.placement import Device

_OLDEST = (5, 17)
_importing = threading.Lock()  # transformers' lazy modules may be seen half made by a second thread


def load_model(
    checkpoint: str | os.PathLike[str],
    device: Device | None = None,
    dtype: torch.dtype = torch.bfloat16,
    *,
    quantize: str | None = None,
    method: str = "nearest",
    precision: str = "w4a16",
    batch_invariant: bool = False,
    device_map: str | Mapping[str, Device] | None = None,
    max_memory: Mapping[int | str, int | str] | None = None,
    experts_device: Device | None = None,
    shard: ShardArgument | None = None,
    attn_implementation: str | None = None,
    revision: str | None = None,
) -> PreTrainedModel:
    """Load an FP4 checkpoint as an ordinary transformers model, for inference, whose quantised weights stay packed.

    Tensors of parts that do not run, such as draft layers or a vision tower, are not read. The model's
    `skipped_tensors` maps the name of each to the reason.

    Args:
        checkpoint: A folder with config.json and safetensors files, or a hub id such as "owner/name".
        device: Where the model will run; the CPU by default.
        dtype: Of activations and unquantised weights: bfloat16 or float16, or float32 on the CPU.
        quantize: "nvfp4" or "mxfp4", to round FP8, 16-bit or float32 routed experts as they are read.
        method: How `quantize` chooses scales, as for `nibblemoe.quantize`.
        precision: As for `Fp4Experts`.
        batch_invariant: As for `Fp4Experts`.
        device_map: In place of `device`: "auto", or any other of transformers' maps that leaves nothing on disk.
        max_memory: What such a map may use of each device, as in transformers.
        experts_device: Where the routed experts live and run, if not with their layers: "cpu" offloads them.
        shard: As for `load_experts`. The model runs once `nibblemoe.parallel` has joined the ranks' shards.
        attn_implementation: As in transformers.
        revision: A branch, tag or commit of a hub repository.

    Raises:
        CheckpointError: The config, or a tensor of a module that runs, is missing, damaged or not understood.
        ImportError: transformers 5.17 or later is not installed.
    """
    if dtype not in FLOATS:
        raise TypeError(f"dtype must be torch.bfloat16, torch.float16 or torch.float32, got {dtype!r}")
    options = LoadOptions.checked(
        quantize=quantize, method=method, precision=precision, batch_invariant=batch_invariant, shard=shard
    )
    with _importing:
        require_transformers("load_model")
        from nibblemoe.integrations.transformers.load import load
        from nibblemoe.integrations.transformers.placement import Placement

    placement = Placement.checked(device, device_map, max_memory, experts_device)
    return load(checkpoint, revision, dtype, attn_implementation, options, placement)


def _probe_layers(config: ModelConfig) -> dict[int | None, Probe] | None:
    try:
        with _importing:
            require_transformers("A later family")
            from nibblemoe.integrations.transformers.skeleton import probe_layers
    except ImportError:
        return None
    return probe_layers(config)


ModelConfig.prober = _probe_layers


def require_transformers(user: str) -> None:
    needed = f"{user} needs transformers {'.'.join(map(str, _OLDEST))} or later"
    remedy = "pip install --upgrade transformers accelerate"
    try:
        from transformers import __version__
    except ImportError as error:
        raise ImportError(f"{needed}, which did not import ({error}): {remedy}") from error
    if tuple(map(int, re.findall(r"\d+", __version__)[:2])) < _OLDEST:
        raise ImportError(f"{needed}, and {__version__} is installed: {remedy}")
