"""Whole models, through transformers. Only this file and `offload` can be imported without it.

configs     the checkpoint's configs as transformers' own, with `corrections` for its older releases
overrides   a caller's changes to them
skeleton    the config's language model on the meta device
naming      the model's name for a tensor in the files
inventory   what becomes of every tensor in the files, settled from the headers
survey      what `load_model` checks, for `inspect`; `footprint` is the memory that it would fill
experts     what a family's experts compute, and the module that takes their place
linears     the modules that take the place of quantised linear layers
cpu_linear  a faster step for the other linear layers on the CPU
placement   which device each module goes to; `offload` is the cache on a GPU for experts that live on the host
load        fills the skeleton; `rounding` is its `dense=`
lora        adapters, through PEFT
counting    `num_parameters`
hook        what `register` changes in transformers; `pretrained` turns such a call into one of `load_model`
upgrade     state dicts of 0.1.0
save        what `save_pretrained` writes, and `overwrite` how it treats an older save
tokenizer   a checkpoint's published tokenizer; `gguf_tokenizer` reads that of a GGUF file
serving     `transformers serve`, for one loaded model
_private    the names that transformers does not promise to keep
subclass    the methods that a loaded model gains
describe    a model as the fused step sees it; `verify` compares the two, and `signature` notices a change
captured    any family's own code in a CUDA graph; `step` and `leaves` make it cheaper
paths       which of those a model takes, and the decoders that it keeps
generate    `model.generate` on them; `caches` converts to and from transformers' caches
decode      one sequence on them, for the commands
kept        a decoder that outlives one answer
batch       several prompts at once
"""

from __future__ import annotations

import importlib
import os
import re
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from nibblemoe.checkpoint.adapter import Adapter
from nibblemoe.checkpoint.io import open_source
from nibblemoe.checkpoint.load import LoadOptions
from nibblemoe.checkpoint.models.config import ModelConfig, Probe
from nibblemoe.layers.share import ShardArgument
from nibblemoe.ops.checks import FLOATS

if TYPE_CHECKING:
    from peft import LoraConfig
    from transformers import PreTrainedModel

    from nibblemoe.integrations.transformers.placement import Device, Placement

_OLDEST, _OLDEST_PEFT = (5, 17), (0, 22)
_importing = threading.RLock()  # transformers' lazy modules may be seen half made by a second thread


def load_model(
    checkpoint: str | os.PathLike[str],
    device: Device | None = None,
    dtype: torch.dtype | str = torch.bfloat16,
    *,
    adapter: str | os.PathLike[str] | None = None,
    quantize: str | None = None,
    dense: str | None = None,
    method: str = "nearest",
    precision: str = "w4a16",
    batch_invariant: bool = False,
    device_map: str | Mapping[str, Device] | None = None,
    max_memory: Mapping[int | str, int | str] | None = None,
    experts_device: Device | None = None,
    expert_cache: int | str | None = None,
    shard: ShardArgument | None = None,
    attn_implementation: str | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
    token: str | bool | None = None,
    **overrides: Any,
) -> PreTrainedModel:
    """Load an FP4 checkpoint as an ordinary transformers model, whose quantised weights stay packed.

    Tensors of parts that do not run, such as draft layers or a vision tower, are not read. The model's
    `skipped_tensors` maps the name of each to the reason.

    Args:
        checkpoint: A folder with config.json and safetensors files, or a hub id such as "owner/name".
        device: Where the model will run; the CPU by default.
        dtype: Of activations and unquantised weights: bfloat16 or float16, or float32 on the CPU. "auto" is the
            config's, or bfloat16 where it names none that can run.
        adapter: A folder with a LoRA adapter that PEFT has saved. It runs beside the weights, in `dtype`.
        quantize: "nvfp4" or "mxfp4", to round FP8, 16-bit or float32 routed experts as they are read.
        dense: "fp8" or "nvfp4", to round the other linear layers too, for faster decoding at some cost in quality.
        method: How `quantize` chooses scales, as for `nibblemoe.quantize`.
        precision: As for `Fp4Experts`.
        batch_invariant: As for `Fp4Experts`.
        device_map: In place of `device`: "auto", or any other of transformers' maps that leaves nothing on disk.
        max_memory: What such a map may use of each device, as in transformers.
        experts_device: Where the routed experts live, if not with their layers: "cpu" offloads them.
        expert_cache: How much of the GPU holds offloaded experts that were used lately: a size such as "8GiB", 0 for
            only two layers' buffers, or "auto" to fill the card but for the context. The default is those buffers.
        shard: As for `load_experts`. The model runs once `nibblemoe.parallel` has joined the ranks' shards.
        attn_implementation: As in transformers.
        revision: A branch, tag or commit of a hub repository.
        subfolder: Where the checkpoint lies within the folder or repository.
        cache_dir, local_files_only, token: As in transformers.
        overrides: Settings in place of the config's, such as `num_experts_per_tok=4`. One that it lacks is a TypeError.

    Raises:
        CheckpointError: The config, or a tensor of a module that runs, is missing, damaged or not understood.
        ImportError: transformers 5.17 or later is not installed, or for an adapter PEFT.
    """
    if dtype != "auto" and _float_type(dtype) is None:
        raise TypeError(f'dtype must be torch.bfloat16, torch.float16, torch.float32 or "auto", got {dtype!r}')
    options = LoadOptions.checked(
        quantize=quantize, method=method, precision=precision, batch_invariant=batch_invariant, shard=shard, dense=dense
    )
    with _importing:
        require_transformers("load_model")
        from nibblemoe.integrations.transformers.load import load
        from nibblemoe.integrations.transformers.offload import Offload
        from nibblemoe.integrations.transformers.placement import Placement

        if adapter is not None:
            _require_peft("An adapter")
            from nibblemoe.integrations.transformers.lora.load import add_adapter

    files = None if adapter is None else Adapter(adapter)  # whose faults show before the model is read
    placement, offload = Placement.checked(device, device_map, max_memory, experts_device), Offload(expert_cache)
    source = open_source(
        checkpoint, revision, subfolder=subfolder, cache_dir=cache_dir, local_files_only=local_files_only, token=token
    )
    config = ModelConfig(source, overrides)
    dtype = _float_type(dtype) or _own_dtype(config, placement)
    model = load(config, dtype, attn_implementation, options, placement, offload)
    if files is not None:
        add_adapter(model, files)
    offload.finish(model.config)
    return model


def prepare_lora(model: PreTrainedModel, config: LoraConfig) -> LoraConfig:
    """Have PEFT adapt this model's packed experts, under `config`, as it would the 16-bit model's.

    It returns `config`, to pass to `peft.get_peft_model`, or by that name to `PeftModel.from_pretrained`. The model
    computes what it did, and from now on the packed layers' part of its state dict is on the host.

    Raises:
        ValueError: `config` would change quantised weights or their biases.
        ImportError: PEFT is not installed.
    """
    with _importing:
        require_transformers("prepare_lora")
        _require_peft("prepare_lora")
        from nibblemoe.integrations.transformers.lora.prepare import prepare

    return prepare(model, config)


def register() -> None:
    """Have transformers' `from_pretrained`, and so `pipeline`, open FP4 mixtures of experts with `load_model`.

    It holds for the rest of the process. Other checkpoints load as before, and a second call changes nothing.

    Raises:
        ImportError: transformers 5.17 or later is not installed.
    """
    with _importing:
        require_transformers("register")
        from nibblemoe.integrations.transformers.hook import install

        install(load_model)


def _float_type(name: object) -> torch.dtype | None:
    return next((each for each in FLOATS if name in (each, str(each).removeprefix("torch."))), None)


def _own_dtype(config: ModelConfig, placement: Placement) -> torch.dtype:
    names = (part.get(key) for part in (config.top, config.text) for key in ("dtype", "torch_dtype"))
    dtype = next(filter(None, map(_float_type, names)), torch.bfloat16)
    asked = placement.device_map
    homes = asked.values() if isinstance(asked, dict) else ["cuda" if torch.cuda.is_available() else "cpu"]
    on_host = all(str(home) == "cpu" for home in (*homes, placement.experts_device or "cpu"))
    return dtype if on_host or dtype != torch.float32 else torch.bfloat16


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
    _require(user, "transformers", _OLDEST, "pip install --upgrade transformers accelerate")


def _require_peft(user: str) -> None:
    _require(user, "peft", _OLDEST_PEFT, "pip install --upgrade peft")


def _require(user: str, package: str, oldest: tuple[int, int], remedy: str) -> None:
    needed = f"{user} needs {package} {'.'.join(map(str, oldest))} or later"
    try:
        version = importlib.import_module(package).__version__
    except ImportError as error:
        raise ImportError(f"{needed}, which did not import ({error}): {remedy}") from error
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest:
        raise ImportError(f"{needed}, and {version} is installed: {remedy}")
