"""The options that several commands share."""

import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import fields, is_dataclass
from importlib.util import find_spec
from typing import Any

import torch
import typer

from nibblemoe.kernels.tuning.device import gpu_of

DEVICE_HELP = "cpu, cuda or cuda:N; by default the GPU, if there is one that the kernels support."
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_DTYPE_ALIASES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def option(*names: str, help: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, show_default=False, **settings)


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of each dataclass among the parameters, so that commands can share groups of options."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: each.annotation for name, each in own.items() if is_dataclass(each.annotation)}

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    parts = [inspect.signature(groups[name]).parameters.values() if name in groups else [own[name]] for name in own]
    flat = [parameter.replace(kind=parameter.KEYWORD_ONLY) for part in parts for parameter in part]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    vars(run)["__signature__"] = inspect.Signature(flat)
    return run


def within(context: typer.Context, name: str, most: int | None, reason: str) -> int:
    """An option's number. Above `most`, one that the user gave is refused, and a default is lowered with a note."""
    value, flag = context.params[name], "--" + name.replace("_", "-")
    if most is None or value <= most:
        return value
    if getattr(context.get_parameter_source(name), "name", None) != "DEFAULT":
        raise typer.BadParameter(f"{value} is more than {most}, since {reason}", param_hint=flag)
    note(f"{flag} is {most}, since {reason}")
    return most


def require(extra: str, user: str, *modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise ImportError(f"{user} needs {', '.join(missing)}: in a clone, pip install '.[{extra}]'")


def note(message: str) -> None:
    typer.echo(f"note: {message}", err=True)


def choice(value: str, choices: Collection[str], hint: str) -> str:
    if value.lower() not in choices:
        raise typer.BadParameter(f"{value!r} is not one of {', '.join(choices)}", param_hint=hint)
    return value.lower()


def chosen_device(text: str | None, hint: str = "--device") -> torch.device:
    """Every command's choice. A GPU that the kernels cannot use is an error if it is named, and else passed over."""
    if text is None:
        if not torch.cuda.is_available():
            return torch.device("cpu")
        if reason := _why_unfit(torch.device("cuda")):
            note(f"using the CPU, since {reason}")
        return torch.device("cpu" if reason else "cuda")
    kind, colon, index = text.lower().partition(":")
    if text.lower() == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or (colon and not index.isdecimal()):
        raise typer.BadParameter(f"{text!r} is not cpu, cuda or cuda:N", param_hint=hint)
    found = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(index or 0) >= found:
        raise typer.BadParameter(f"there is no {text}: PyTorch finds {found} CUDA devices", param_hint=hint)
    device = torch.device("cuda", int(index or 0))
    if reason := _why_unfit(device):
        raise typer.BadParameter(f"{reason}; use {hint} cpu", param_hint=hint)
    return device


def _why_unfit(gpu: torch.device) -> str | None:
    if torch.version.hip:
        return "the GPU kernels need an NVIDIA card, and this PyTorch is built for ROCm"
    try:
        gpu_of(gpu)
    except RuntimeError as error:
        return str(error)
    return None if find_spec("triton") else "the GPU kernels need Triton, which is not installed"


def chosen_dtype(text: str, device: torch.device) -> str:
    """A key of DTYPES."""
    dtype = choice(_DTYPE_ALIASES.get(text.lower(), text), DTYPES, "--dtype")
    if dtype == "fp32" and device.type != "cpu":
        raise typer.BadParameter("fp32 runs only with --device cpu", param_hint="--dtype")
    return dtype


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
