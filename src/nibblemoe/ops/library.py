"""How an op is registered, and how it reaches the GPU kernels."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

# Library.define costs a third of the host time of the custom_op decorator.
_library = torch.library.Library("nibblemoe", "FRAGMENT")


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Register an op for inference, and return its caller.

    `run` serves the CPU and the GPU, and `fake` the compiler; both check their arguments. The op passes no gradient,
    and outside `torch.compile` a backward pass through its result is an error.
    """
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CPU")
    _library.impl(name, run, "CUDA")
    torch.library.register_fake(f"nibblemoe::{name}", fake, lib=_library)
    op = getattr(torch.ops.nibblemoe, name).default
    returns = not schema.endswith("()")

    def call(*arguments: Any) -> Any:
        if torch.is_grad_enabled() and any(isinstance(each, torch.Tensor) and each.requires_grad for each in arguments):
            if returns and not torch.compiler.is_compiling():  # the compiler would trace the backward pass, used or not
                return _NoBackward.apply(op, *arguments)
            return op(*(value.detach() if isinstance(value, torch.Tensor) else value for value in arguments))
        return op(*arguments)

    return call


class _NoBackward(torch.autograd.Function):
    """Makes a backward pass an error, where it would otherwise leave gradients out."""

    @staticmethod
    def forward(ctx: Any, op: Any, *arguments: Any) -> Any:
        ctx.op = op
        return op(*arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise RuntimeError(f"{ctx.op.name()} is for inference and has no backward pass")


@cache
def gpu_kernels(module: str) -> ModuleType:
    """A module of `nibblemoe.kernels.gpu`. Nothing else imports Triton, so the CPU paths work without it."""
    try:
        return import_module(f"nibblemoe.kernels.gpu.{module}")
    except ImportError as error:
        raise RuntimeError(f"the GPU kernels need Triton 3.6 or later, which did not import: {error}") from error
