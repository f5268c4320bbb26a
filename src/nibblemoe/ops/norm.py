"""The ops `rms_norm` and `fused_add_rms_norm`, each with a twin that writes to the caller's tensors."""

import math

import torch

from nibblemoe.ops.checks import FLOATS, check_devices, check_dtype, check_shape, check_tensors
from nibblemoe.ops.library import define, gpu_kernels
from nibblemoe.ops.outputs import check_like, check_writable, store
from nibblemoe.reference import norm as reference


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """x / sqrt(mean(x^2) + eps) * weight over the last dimension, in float32 and rounded once. `out` may be x."""
    check_tensors(x=x, weight=weight)
    if out is None:
        return _norm_op(x, weight, eps)
    check_tensors(out=out)
    if torch.compiler.is_compiling():
        return store("out", out, _norm_op(x, weight, eps))
    _norm_into_op(x, weight, eps, out)
    return out


def fused_add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6, *, inplace: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """`rms_norm(x + residual, weight, eps)` and `x + residual`. With `inplace` they replace x and residual."""
    check_tensors(x=x, residual=residual, weight=weight)
    if not inplace:
        return _add_op(x, residual, weight, eps)
    if torch.compiler.is_compiling():
        out, total = _add_op(x, residual, weight, eps)
        return store("x", x, out), store("residual", residual, total)
    _add_inplace_op(x, residual, weight, eps)
    return x, residual


def _check(x: torch.Tensor, weight: torch.Tensor, eps: float, **like_x: torch.Tensor) -> None:
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must be [..., H] with H at least 1, got {tuple(x.shape)}")
    check_dtype("x", x, FLOATS)
    check_shape("weight", weight, x.shape[-1])
    check_dtype("weight", weight, FLOATS)
    check_devices(x=x, weight=weight)
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be a finite number of at least 0, got {eps}")
    for name, value in like_x.items():
        check_like(name, value, x, x.shape[-1])


def _fill(
    x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, eps: float,
    out: torch.Tensor, total: torch.Tensor | None,
) -> None:  # fmt: skip
    if x.is_cuda:
        gpu_kernels("elementwise.norm").rms_norm(x, residual, weight, eps, out, total)
    else:
        out.copy_(reference.rms_norm(x if residual is None else torch.add(x, residual, out=total), weight, eps))


def _allocate(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    _check(x, weight, eps)
    return x.new_empty(x.shape)


def _norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    _fill(x, None, weight, eps, out := _allocate(x, weight, eps), None)
    return out


def _check_into(x: torch.Tensor, weight: torch.Tensor, eps: float, out: torch.Tensor) -> None:
    _check(x, weight, eps, out=out)
    check_writable(out=out)


def _norm_into(x: torch.Tensor, weight: torch.Tensor, eps: float, out: torch.Tensor) -> None:
    _check_into(x, weight, eps, out)
    _fill(x, None, weight, eps, out, None)


def _allocate_both(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    _check(x, weight, eps, residual=residual)
    return x.new_empty(x.shape), x.new_empty(x.shape)


def _add(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float) -> tuple[torch.Tensor, ...]:
    results = _allocate_both(x, residual, weight, eps)
    _fill(x, residual, weight, eps, *results)
    return results


def _check_inplace(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float) -> None:
    _check(x, weight, eps, residual=residual)
    check_writable(x=x, residual=residual)


def _add_inplace(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float) -> None:
    _check_inplace(x, residual, weight, eps)
    _fill(x, residual, weight, eps, x, residual)


_norm_op = define("rms_norm(Tensor x, Tensor weight, float eps) -> Tensor", _norm, _allocate)
_norm_into_op = define(
    "rms_norm_into(Tensor x, Tensor weight, float eps, Tensor(a!) out) -> ()", _norm_into, _check_into
)
_add_op = define(
    "fused_add_rms_norm(Tensor x, Tensor residual, Tensor weight, float eps) -> (Tensor, Tensor)", _add, _allocate_both
)
_add_inplace_op = define(
    "fused_add_rms_norm_inplace(Tensor(a!) x, Tensor(b!) residual, Tensor weight, float eps) -> ()",
    _add_inplace,
    _check_inplace,
)
