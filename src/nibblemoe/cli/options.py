"""The options that several commands share."""

from collections.abc import Collection
from typing import Any

import torch
import typer

DEVICE_HELP = "cpu, cuda or cuda:N; by default the GPU if there is one."
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_DTYPE_ALIASES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def option(*names: str, help: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, show_default=False, **settings)


def choice(value: str, choices: Collection[str], hint: str) -> str:
    if value.lower() not in choices:
        raise typer.BadParameter(f"{value!r} is not one of {', '.join(choices)}", param_hint=hint)
    return value.lower()


def chosen_device(text: str | None, hint: str = "--device") -> torch.device:
    if text is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, colon, index = text.lower().partition(":")
    if text.lower() == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or (colon and not index.isdecimal()):
        raise typer.BadParameter(f"{text!r} is not cpu, cuda or cuda:N", param_hint=hint)
    found = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(index or 0) >= found:
        raise typer.BadParameter(f"there is no {text}: PyTorch finds {found} CUDA devices", param_hint=hint)
    return torch.device("cuda", int(index or 0))


def chosen_dtype(text: str, device: torch.device) -> str:
    """A key of DTYPES."""
    dtype = choice(_DTYPE_ALIASES.get(text.lower(), text), DTYPES, "--dtype")
    if dtype == "fp32" and device.type != "cpu":
        raise typer.BadParameter("fp32 runs only with --device cpu", param_hint="--dtype")
    return dtype


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
