"""How an op is registered, and how it reaches the GPU kernels."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from nibblemoe.ops.autograd import Backward, differentiable, forbid_backward, wanting_gradients

# Library.define costs a third of the host time of the custom_op decorator.
_library = torch.library.Library("nibblemoe", "FRAGMENT")


def define(
    schema: str, run: Callable[..., Any], fake: Callable[..., Any], backward: Backward | None = None, *,
    waits: bool = False,
) -> Callable[..., Any]:  # fmt: skip
    """Register an op, and return its caller.

    `run` serves the CPU and the GPU, and `fake` the compiler; both check their arguments. Without `backward`, a
    backward pass is an error. An op that `waits` for the device is kept out of CUDA graphs.
    """
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *[torch.Tag.cudagraph_unsafe] * waits))
    _library.impl(name, run, "CPU")
    _library.impl(name, run, "CUDA")
    torch.library.register_fake(f"nibblemoe::{name}", fake, lib=_library)
    op = getattr(torch.ops.nibblemoe, name).default
    written = _written(schema)
    with_backward = None if backward is None else differentiable(schema, op, backward)

    def call(*arguments: Any) -> Any:
        if not (inputs := wanting_gradients(arguments)):
            return op(*arguments)
        if with_backward is not None:
            return with_backward(*arguments)
        result = op(*(value.detach() if isinstance(value, torch.Tensor) else value for value in arguments))
        forbid_backward(f"nibblemoe::{name}", inputs, [*_as_tuple(result), *(arguments[index] for index in written)])
        return result

    return call


def define_kernel(
    schema: str, allocate: Callable[..., Any], kernel: str, twin: Callable[..., Any]
) -> Callable[..., Any]:
    """Register an op that is a kernel on the GPU and plain PyTorch on the CPU.

    `allocate` checks the arguments and returns the results, unfilled, or None if the op writes to its arguments.
    `kernel`, a function's path under `kernels.gpu`, takes the arguments and then those results. `twin` takes the
    arguments and returns the values. If there is nothing to fill, neither is called.
    """
    (module, _, function), written = kernel.rpartition("."), _written(schema)

    def run(*arguments: Any) -> Any:
        results = _as_tuple(result := allocate(*arguments))
        targets = results or [arguments[index] for index in written]
        if any(target is not None and target.numel() for target in targets):
            if arguments[0].is_cuda:
                getattr(gpu_kernels(module), function)(*arguments, *results)
            else:
                for target, values in zip(targets, _as_tuple(twin(*arguments)), strict=True):
                    if values is not None:
                        target.copy_(values)
        return result

    return define(schema, run, allocate)


def _written(schema: str) -> list[int]:
    return [index for index, argument in enumerate(torch._C.parse_schema(schema).arguments) if argument.is_write]


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else () if result is None else (result,)


@cache
def gpu_kernels(module: str) -> ModuleType:
    """A module of `nibblemoe.kernels.gpu`. Nothing else imports Triton, so the CPU paths work without it."""
    try:
        return import_module(f"nibblemoe.kernels.gpu.{module}")
    except ImportError as error:
        raise RuntimeError(f"the GPU kernels need Triton 3.6 or later, which did not import: {error}") from error
