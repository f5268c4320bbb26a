"""The ops `rms_norm` and `fused_add_rms_norm`, each with a twin that writes to the caller's tensors."""

import math

import torch

from nibblemoe.ops.checks import FLOATS, check_devices, check_dtype, check_shape, check_tensors
from nibblemoe.ops.library import define_kernel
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
    check_shape("weight", weight, x.shape[-1], dtypes=FLOATS)
    check_devices(x=x, weight=weight)
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be a finite number of at least 0, got {eps}")
    for name, value in like_x.items():
        check_like(name, value, x, x.shape[-1])


def _allocate(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    _check(x, weight, eps)
    return x.new_empty(x.shape)


def _check_into(x: torch.Tensor, weight: torch.Tensor, eps: float, out: torch.Tensor) -> None:
    _check(x, weight, eps, out=out)
    check_writable(out=out)


def _allocate_both(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    _check(x, weight, eps, residual=residual)
    return x.new_empty(x.shape), x.new_empty(x.shape)


def _check_inplace(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float) -> None:
    _check(x, weight, eps, residual=residual)
    check_writable(x=x, residual=residual)


_NORM = "rms_norm(Tensor x, Tensor weight, float eps) -> Tensor"
_NORM_INTO = "rms_norm_into(Tensor x, Tensor weight, float eps, Tensor(a!) out) -> ()"
_ADD = "fused_add_rms_norm(Tensor x, Tensor residual, Tensor weight, float eps) -> (Tensor, Tensor)"
_ADD_INPLACE = "fused_add_rms_norm_inplace(Tensor(a!) x, Tensor(b!) residual, Tensor weight, float eps) -> ()"
_norm = "elementwise.norm.rms_norm", lambda x, weight, eps, *_: reference.rms_norm(x, weight, eps)
_add = "elementwise.norm.fused_add_rms_norm", reference.fused_add_rms_norm
_norm_op, _norm_into_op = define_kernel(_NORM, _allocate, *_norm), define_kernel(_NORM_INTO, _check_into, *_norm)
_add_op = define_kernel(_ADD, _allocate_both, *_add)
_add_inplace_op = define_kernel(_ADD_INPLACE, _check_inplace, *_add)
