"""The models and tokenizers that the commands run. transformers is imported only once one is wanted."""

import gc
import os
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Annotated, Any

import torch
import typer

from nibblemoe.checkpoint.errors import CheckpointError, blaming, listed
from nibblemoe.checkpoint.io import Folder, is_gguf, open_source
from nibblemoe.checkpoint.load import DENSE_FORMATS
from nibblemoe.checkpoint.models.config import ModelConfig
from nibblemoe.cli.fit import what_would_fit
from nibblemoe.cli.options import DEVICE_HELP, DTYPES, choice, chosen_device, chosen_dtype, option
from nibblemoe.formats.spec import FORMATS
from nibblemoe.generation.positions import max_positions
from nibblemoe.integrations.transformers import load_model, require_transformers
from nibblemoe.integrations.transformers.offload import AUTO, cache_size
from nibblemoe.layers.checks import PRECISIONS
from nibblemoe.quantization.weights import METHODS

_TOKENIZER_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py"]


@dataclass(frozen=True)
class ModelOptions:
    """Of every command that runs a whole model."""

    model: Annotated[
        str,
        typer.Argument(
            help="A folder, a .gguf file or a hub id. 16-bit experts are quantised on load.", show_default=False
        ),
    ]
    device: Annotated[str | None, option(help=DEVICE_HELP)] = None
    adapter: Annotated[str | None, option(metavar="FOLDER", help="A LoRA adapter that PEFT has saved.")] = None
    experts_device: Annotated[
        str | None, option(help="cpu keeps the routed experts in host memory, for a model that the GPU cannot hold.")
    ] = None
    expert_cache: Annotated[
        str, typer.Option(metavar="SIZE", help="How much of the GPU keeps such experts: a size like 8GiB, 0 or auto.")
    ] = "auto"
    dtype: Annotated[str, typer.Option(help="Of activations: bf16, fp16, or fp32 on the CPU.")] = "bf16"
    format: Annotated[str | None, option(help="For a 16-bit MODEL: nvfp4, the default, or mxfp4.")] = None
    method: Annotated[str, typer.Option(help="For a 16-bit MODEL or --dense: search or nearest.")] = "search"
    dense: Annotated[str | None, option(help="fp8 or nvfp4: round the other linear layers too, as they load.")] = None
    tokenizer: Annotated[str | None, option(help="A folder or a hub id, in place of MODEL's own.")] = None
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the tokenizer's own Python code, if it has any.")
    ] = False
    revision: Annotated[str | None, option(help="A branch, tag or commit of MODEL on the hub.")] = None


@dataclass(frozen=True)
class DecodingOptions(ModelOptions):
    """Of those that write text with it."""

    precision: Annotated[str, typer.Option(help=f"One of {', '.join(PRECISIONS)}.")] = "w4a16"
    compile: Annotated[
        bool, typer.Option("--compile", help="On a GPU, use torch.compile for a family that has no fused step.")
    ] = False

    def __post_init__(self) -> None:
        choice(self.precision, PRECISIONS, "--precision")


class Subject:
    """A checkpoint and how to load it, checked as far as its config allows."""

    def __init__(self, options: ModelOptions):
        self.options, self.device = options, chosen_device(options.device)
        self.dtype = chosen_dtype(options.dtype, self.device)
        experts = options.experts_device
        self._experts_device = None if experts is None else chosen_device(experts, "--experts-device")
        self._expert_cache = _cache_size(options.expert_cache, self.device.type == "cuda" and experts is not None)
        format = None if options.format is None else choice(options.format, FORMATS, "--format")
        self._method = choice(options.method, METHODS, "--method")
        self._dense = None if options.dense is None else choice(options.dense, DENSE_FORMATS, "--dense")
        self._config = ModelConfig(open_source(options.model, options.revision))
        self.positions = max_positions(self._config.text)
        self.quantize = None if _is_quantized(self._config) else format or "nvfp4"
        if format and not self.quantize:
            raise typer.BadParameter("this option is decided by a quantised MODEL", param_hint="--format")

    def __str__(self) -> str:
        how = f", quantised on load to {self.quantize.upper()} by {self._method}" if self.quantize else ""
        how += f", with dense layers in {self._dense.upper()}" if self._dense else ""
        return self.options.model + how + (f", with the adapter {self.options.adapter}" if self.options.adapter else "")

    def load(self, precision: str) -> Any:
        if self.quantize:
            typer.echo(f"Loading {self}", err=True)
        with suppress(torch.OutOfMemoryError):  # and with it the traceback, which holds all that was loaded
            return self._load(precision)
        gc.collect()
        raise MemoryError(what_would_fit(self._config, self.device, self._experts_device is not None, self._dense))

    def _load(self, precision: str) -> Any:
        return load_model(
            self.options.model,
            self.device,
            DTYPES[self.dtype],
            adapter=self.options.adapter,
            quantize=self.quantize,
            dense=self._dense,
            method=self._method,
            precision=precision.lower(),
            experts_device=self._experts_device,
            expert_cache=self._expert_cache,
            revision=self.options.revision,
        )

    def tokenizer(self) -> Any:
        """Its own, or the one that --tokenizer names."""
        return chosen_tokenizer(self._config.source, self.options.tokenizer, self.options.trust_remote_code)


def _cache_size(text: str, offloading: bool) -> int | str | None:
    try:
        size = cache_size(text, "it")
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--expert-cache") from None
    if size != AUTO and not offloading:
        raise typer.BadParameter("this option needs a GPU and --experts-device cpu", param_hint="--expert-cache")
    return size


def chosen_tokenizer(source: Folder, other: str | None, trust_remote_code: bool) -> Any:
    quiet_transformers()
    from nibblemoe.integrations.transformers.tokenizer import load_tokenizer

    source = source if other is None else open_source(_downloaded(other))
    return load_tokenizer(source, trust_remote_code=trust_remote_code)


def _downloaded(tokenizer: str) -> str:
    """A local path. A tokenizer's repository, unlike a model's, need not have a config.json."""
    from huggingface_hub import snapshot_download

    if os.path.exists(os.path.expanduser(tokenizer)) or is_gguf(tokenizer):
        return tokenizer
    with blaming(f"{tokenizer}: there is no such folder, and the hub gave no tokenizer for it", Exception):
        return snapshot_download(tokenizer, allow_patterns=_TOKENIZER_FILES)


def _is_quantized(config: ModelConfig) -> bool:
    return config.quantization.method is not None


def positions_of(checkpoint: str) -> int | None:
    return max_positions(ModelConfig(open_source(checkpoint)).text)


def load_baseline(checkpoint: str, device: torch.device, dtype: torch.dtype) -> Any:
    """A quantised checkpoint with its activations unrounded, or a 16-bit one on transformers' own experts."""
    if _is_quantized(stored := ModelConfig(open_source(checkpoint))):
        return load_model(checkpoint, device, dtype)
    transformers = quiet_transformers()
    from nibblemoe.integrations.transformers.configs import read_config
    from nibblemoe.integrations.transformers.corrections import correct_model

    config = read_config(stored)
    with blaming(f"{checkpoint}: transformers cannot load it", Exception):  # its errors are of no common class
        model, outcome = transformers.AutoModelForCausalLM.from_pretrained(
            os.path.expanduser(checkpoint),
            config=config,
            generation_config=transformers.GenerationConfig(),  # it writes no text, so it need not read the file
            dtype=dtype,
            device_map=device,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    if outcome["missing_keys"]:
        raise CheckpointError(f"{checkpoint}: has no weights for {listed(sorted(outcome['missing_keys']))}")
    if spoilt := [name for name, weight in model.state_dict().items() if weight.numel() and weight.amax().isnan()]:
        raise CheckpointError(f"{checkpoint}: has NaN in {listed(spoilt)}")
    correct_model(model, stored.where)
    return model


def quiet_transformers() -> ModuleType:
    require_transformers("this command")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers
