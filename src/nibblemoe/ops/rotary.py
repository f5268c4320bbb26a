"""The op `rope`, and `rope_inplace`."""

from typing import Any

import torch

from nibblemoe.ops.checks import FLOATS, INDICES, check_devices, check_dtype, check_shape, check_tensors
from nibblemoe.ops.library import define_kernel
from nibblemoe.ops.outputs import check_writable, store
from nibblemoe.reference import rotary as reference


def rope(
    q: torch.Tensor,
    k: torch.Tensor | None,
    positions: torch.Tensor,
    cos_sin: torch.Tensor,
    *,
    interleaved: bool = False,
    at_end: bool = False,
    inverse: bool = False,
    inplace: bool = False,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Rotate R dimensions of every head of q and k [..., heads, D] by the angles of `positions` [...].

    A row of `cos_sin` [P, R] holds R / 2 cosines, then the sines. The first R dimensions turn, or the last if `at_end`.
    Dimension i pairs with i + R / 2 (NeoX), or with its neighbour if `interleaved`. A position outside [0, P) makes
    its token's R dimensions NaN. k can be None, and can differ from q in heads and in D.
    """
    check_tensors(q=q, positions=positions, cos_sin=cos_sin)
    if k is not None:
        check_tensors(k=k)
    if inplace and k is q:
        raise ValueError("k must be None or another tensor than q to turn in place, got q twice")
    if inplace and not torch.compiler.is_compiling():
        _inplace_op(q, k, positions, cos_sin, interleaved, at_end, inverse)
        return q, k
    q_out, k_out = _op(q, k, positions, cos_sin, interleaved, at_end, inverse)
    if inplace:
        return store("q", q, q_out), None if k is None else store("k", k, k_out)
    return q_out, None if k is None else k_out


def _check(q: torch.Tensor, k: torch.Tensor | None, positions: torch.Tensor, cos_sin: torch.Tensor) -> None:
    if cos_sin.ndim != 2 or 0 in cos_sin.shape or cos_sin.shape[1] % 2:
        raise ValueError(f"cos_sin must be [P, R], not empty and with R even, got {tuple(cos_sin.shape)}")
    check_dtype("cos_sin", cos_sin, FLOATS)
    check_dtype("positions", positions, INDICES)
    for name, value, dtypes in ("q", q, FLOATS), ("k", k, (q.dtype,)):
        if value is not None:
            check_shape(name, value, *positions.shape, "heads", "D", dtypes=dtypes)
            if value.shape[-1] < cos_sin.shape[1]:
                raise ValueError(f"{name} must have heads of at least R = {cos_sin.shape[1]}, got {value.shape[-1]}")
    check_devices(q=q, k=k, positions=positions, cos_sin=cos_sin)


def _allocate(q: torch.Tensor, k: torch.Tensor | None, *rest: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """An op cannot return None, so an empty tensor stands for a missing k."""
    _check(q, k, *rest[:2])
    return q.new_empty(q.shape), q.new_empty(0 if k is None else k.shape)


def _check_inplace(q: torch.Tensor, k: torch.Tensor | None, *rest: Any) -> None:
    _check(q, k, *rest[:2])
    check_writable(q=q, k=k)


def _twin(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    q, k, positions, cos_sin, interleaved, at_end, inverse = arguments
    return reference.rope(q, k, positions, cos_sin, interleaved=interleaved, at_end=at_end, inverse=inverse)


_REST = "Tensor positions, Tensor cos_sin, bool interleaved, bool at_end, bool inverse"
_rope = "elementwise.rotary.rope", _twin
_op = define_kernel(f"rope(Tensor q, Tensor? k, {_REST}) -> (Tensor, Tensor)", _allocate, *_rope)
_inplace_op = define_kernel(f"rope_inplace(Tensor(a!) q, Tensor(b!)? k, {_REST}) -> ()", _check_inplace, *_rope)
