"""The op `silu_and_mul`, and `silu_and_mul_into` for a caller's buffer."""

import torch

from nibblemoe.formats.activation import Activation
from nibblemoe.ops.checks import FLOATS, check_dtype, check_tensors
from nibblemoe.ops.library import define_kernel
from nibblemoe.ops.outputs import check_like, check_writable, store
from nibblemoe.reference import swiglu as reference


def silu_and_mul(x: torch.Tensor, *, limit: float | None = None, out: torch.Tensor | None = None) -> torch.Tensor:
    """silu(gate) * up, in float32 and rounded once: [..., 2 I], gate first, to [..., I].

    `limit` first clamps the gate from above and up on both sides.
    """
    check_tensors(x=x)
    if out is None:
        return _op(x, limit)
    check_tensors(out=out)
    if torch.compiler.is_compiling():
        return store("out", out, _op(x, limit))
    _into_op(x, limit, out)
    return out


def _check(x: torch.Tensor, limit: float | None, out: torch.Tensor | None = None) -> None:
    if x.ndim == 0 or x.shape[-1] == 0 or x.shape[-1] % 2:
        raise ValueError(f"x must be [..., 2 I] with I at least 1, got {tuple(x.shape)}")
    check_dtype("x", x, FLOATS)
    Activation.checked("silu", limit, None, gated=True)
    if out is not None:
        check_like("out", out, x, x.shape[-1] // 2)
        check_writable(out=out)


def _allocate(x: torch.Tensor, limit: float | None) -> torch.Tensor:
    _check(x, limit)
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 2))


def _twin(x: torch.Tensor, limit: float | None, *_: torch.Tensor) -> torch.Tensor:
    return reference.silu_and_mul(x, limit=limit)


_KERNEL = "elementwise.swiglu.silu_and_mul"
_op = define_kernel("silu_and_mul(Tensor x, float? limit) -> Tensor", _allocate, _KERNEL, _twin)
_into_op = define_kernel("silu_and_mul_into(Tensor x, float? limit, Tensor(a!) out) -> ()", _check, _KERNEL, _twin)
