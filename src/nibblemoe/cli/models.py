"""The models and tokenizers that `generate` and `eval` run. transformers is imported only once one is wanted."""

import os
from dataclasses import dataclass
from types import ModuleType
from typing import Annotated, Any

import torch
import typer

from nibblemoe.checkpoint.errors import CheckpointError, blaming, listed
from nibblemoe.checkpoint.io import open_source
from nibblemoe.checkpoint.models.config import ModelConfig
from nibblemoe.cli.options import choice, option
from nibblemoe.formats.spec import FORMATS
from nibblemoe.integrations.transformers import load_model, require_transformers
from nibblemoe.quantization.weights import METHODS

ModelArgument = Annotated[
    str, typer.Argument(help="A folder or a hub id. 16-bit experts are quantised on load.", show_default=False)
]
FormatOption = Annotated[str | None, option(help="For a 16-bit MODEL: nvfp4, the default, or mxfp4.")]
MethodOption = Annotated[str, typer.Option(help="For a 16-bit MODEL: search or nearest.")]
DtypeOption = Annotated[str, typer.Option(help="Of activations: bf16, fp16, or fp32 on the CPU.")]
ExpertsDeviceOption = Annotated[
    str | None, option(help="cpu keeps the routed experts off the GPU, and runs them there.")
]
TokenizerOption = Annotated[str | None, option(help="A folder or a hub id, in place of MODEL's own.")]
RevisionOption = Annotated[str | None, option(help="A branch, tag or commit of MODEL on the hub.")]

_TOKENIZER_FILES = {"tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "tekken.json"}


@dataclass(frozen=True)
class Subject:
    """A checkpoint, and how to load it."""

    checkpoint: str
    revision: str | None
    quantize: str | None
    method: str

    @staticmethod
    def checked(checkpoint: str, revision: str | None, format: str | None, method: str) -> "Subject":
        format = None if format is None else choice(format, FORMATS, "--format")
        method = choice(method, METHODS, "--method")
        if not is_quantized(checkpoint, revision):
            return Subject(checkpoint, revision, format or "nvfp4", method)
        if format is not None:
            raise typer.BadParameter("this option is decided by a quantised MODEL", param_hint="--format")
        return Subject(checkpoint, revision, None, method)

    def __str__(self) -> str:
        how = f", quantised on load to {self.quantize.upper()} by {self.method}" if self.quantize else ""
        return self.checkpoint + how

    def load(self, device: torch.device, dtype: torch.dtype, **options: Any) -> Any:
        return load_model(
            self.checkpoint,
            device,
            dtype,
            quantize=self.quantize,
            method=self.method,
            revision=self.revision,
            **options,
        )

    def tokenizer(self, other: str | None) -> Any:
        """Its own tokenizer, or the one in `other`."""
        name, revision = (self.checkpoint, self.revision) if other is None else (other, None)
        path = os.path.expanduser(name)
        # Without its files, transformers makes a tokenizer that knows no words.
        if os.path.isdir(path) and _TOKENIZER_FILES.isdisjoint(os.listdir(path)):
            raise CheckpointError(f"{name}: has no tokenizer; name one with --tokenizer")
        auto = _transformers().AutoTokenizer
        with blaming(f"{name}: its tokenizer cannot be loaded", Exception):  # the library raises the base class
            return auto.from_pretrained(path, revision=revision, trust_remote_code=False)


def is_quantized(checkpoint: str, revision: str | None = None) -> bool:
    return ModelConfig(open_source(checkpoint, revision)).quantization.method is not None


def load_baseline(checkpoint: str, device: torch.device, dtype: torch.dtype) -> Any:
    """A quantised checkpoint with its activations unrounded, or a 16-bit one as transformers runs it."""
    if is_quantized(checkpoint):
        return load_model(checkpoint, device, dtype)
    auto = _transformers().AutoModelForCausalLM
    with blaming(f"{checkpoint}: transformers cannot load it", Exception):  # its errors are of no common class
        model, outcome = auto.from_pretrained(
            os.path.expanduser(checkpoint),
            dtype=dtype,
            device_map=device,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    if outcome["missing_keys"]:
        raise CheckpointError(f"{checkpoint}: has no weights for {listed(sorted(outcome['missing_keys']))}")
    return model


def _transformers() -> ModuleType:
    require_transformers("this command")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers
