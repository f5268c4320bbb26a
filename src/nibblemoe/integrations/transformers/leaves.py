"""Our norms and GEMVs in the place of a family's own, for a step that runs the rest of its code."""

import copy
import inspect
from functools import partial
from typing import Any

import torch
from torch import nn

from nibblemoe.integrations.transformers.cpu_linear import CpuLinear
from nibblemoe.kernels.block import Dense, Input, Norm
from nibblemoe.kernels.tuning.decode import MOST_TOKENS
from nibblemoe.ops.library import gpu_kernels

_LEAST_WEIGHTS = 1 << 20  # below which a launch is all that counts


def faster(leaf: Any, known: dict[Any, float | None]) -> nn.Module:
    """A copy of a module without children, on the same weights, or else itself. `known` keeps what was probed."""
    weight = leaf._parameters.get("weight")
    if type(weight) is not nn.Parameter or not weight.is_cuda or not weight.is_contiguous() or weight.data_ptr() % 16:
        return leaf
    if leaf._forward_hooks or leaf._forward_pre_hooks or "forward" in vars(leaf):
        return leaf
    if type(leaf) in (nn.Linear, CpuLinear) and weight.numel() >= _LEAST_WEIGHTS and weight.shape[1] % 16 == 0:
        forward = partial(_linear, leaf)
    elif (norm := _as_norm(leaf, known)) is not None:
        forward = partial(_norm, leaf, norm)
    else:
        return leaf
    replica = copy.copy(leaf)
    replica.forward = forward
    return replica


def _linear(leaf: nn.Linear, x: torch.Tensor) -> torch.Tensor:
    if x.numel() > MOST_TOKENS * leaf.in_features or x.dtype != leaf.weight.dtype:
        return leaf(x)
    return gpu_kernels("decode.linear").linear(x, Dense(leaf.weight, None, leaf.bias))


def _norm(leaf: nn.Module, norm: Norm, x: torch.Tensor) -> torch.Tensor:
    if x.dtype != norm.gain.dtype or x.shape[-1] != len(norm.gain):
        return leaf(x)
    launch = gpu_kernels("runtime.launch")
    rows, out = launch.contiguous(x).view(-1, x.shape[-1]), x.new_empty(x.shape)
    launch.launcher(x.get_device()).run([gpu_kernels("decode.rows").finish(Input(rows, norm=norm), None, out)])
    return out


def _as_norm(leaf: Any, known: dict[Any, float | None]) -> Norm | None:
    eps: Any = getattr(leaf, "variance_epsilon", getattr(leaf, "eps", None))
    simple = leaf.weight.ndim == 1 and len(leaf._parameters) == 1 and not leaf._buffers and isinstance(eps, float)
    if not (
        simple and type(leaf).__name__.endswith("RMSNorm") and len(inspect.signature(leaf.forward).parameters) == 1
    ):
        return None
    kind = type(leaf), leaf.weight.shape, leaf.weight.dtype, repr({k: v for k, v in vars(leaf).items() if k[0] != "_"})
    if kind not in known:
        known[kind] = _offset(leaf, eps)
    return None if (offset := known[kind]) is None else Norm(leaf.weight, eps, offset)


def _offset(leaf: Any, eps: float) -> float | None:
    """By its values on a gain of our own: rows of rising size, and small ones, in which eps counts."""
    generator, size, dtype = torch.Generator().manual_seed(0), len(leaf.weight), leaf.weight.dtype
    gain, x = (torch.randn(*shape, size, generator=generator, device="cpu") for shape in ((), (1, 3)))
    x = (x * torch.linspace(0.1, 2, size, device="cpu") * x.new_tensor([[eps**0.5], [1], [300]])).to(dtype)
    probe = copy.copy(leaf)
    probe._parameters = {"weight": nn.Parameter(gain.to(dtype), False)}
    theirs, wide = probe.forward(x), x.float()
    for offset in 0.0, 1.0:
        ours = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * (probe.weight.float() + offset)
        if (theirs.dtype, theirs.shape) == (dtype, x.shape) and (
            (theirs - ours).norm(dim=-1) < 0.01 * ours.norm(dim=-1)
        ).all():
            return offset
    return None
