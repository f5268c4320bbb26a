"""The op `fp4_gemv`: a few rows times NVFP4 weights as block-scaled kernels keep them, with no repacking."""

from typing import Any

import torch

from nibblemoe.formats import NVFP4
from nibblemoe.formats.swizzle import swizzled_bytes
from nibblemoe.ops.checks import FLOATS, INDICES, as_bytes, check_activations, check_devices, check_shape, check_tensors
from nibblemoe.ops.library import define_kernel
from nibblemoe.ops.outputs import check_writable
from nibblemoe.reference import gemv as reference


def fp4_gemv(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    alpha: torch.Tensor | float = 1.0,
    *,
    x_scales: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """out[m] = alpha * W x[m]: `grouped_fp4_gemv` for one matrix, with codes [N, K/2] and scales [S], to [M, N]."""
    return _call(x, x_scales, codes, scales, alpha, None, out)


def grouped_fp4_gemv(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    alpha: torch.Tensor | float,
    ids: torch.Tensor,
    *,
    x_scales: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """out[m, j] = alpha[e] * W[e] x[m] with e = ids[m, j], summed in float32 in an order that depends on K alone.

    Args:
        x: [M, K], or with `x_scales` its codes [M, K/2].
        codes: [E, N, K/2], with K a multiple of 16.
        scales: Swizzled E4M3 [E, S]. Their padding is never used.
        alpha: A number, or float32 [E]: the GEMM of the global scales.
        ids: [M, k]. An id outside [0, E) gives zeros.
        x_scales: The swizzled scales of x, as `quantize_fp4` gives them.
        out: [M, k, N], of any floating dtype. A new one has x's dtype, or bfloat16 if x is codes.
    """
    check_tensors(ids=ids)
    return _call(x, x_scales, codes, scales, alpha, ids, out)


def _call(
    x: torch.Tensor, x_scales: torch.Tensor | None, codes: torch.Tensor, scales: torch.Tensor,
    alpha: torch.Tensor | float, ids: torch.Tensor | None, out: torch.Tensor | None,
) -> torch.Tensor:  # fmt: skip
    optional = {name: each for name, each in (("x_scales", x_scales), ("out", out)) if each is not None}
    check_tensors(x=x, codes=codes, scales=scales, **optional)
    if not isinstance(alpha, torch.Tensor | int | float):
        raise TypeError(f"alpha must be a number or a tensor, got {type(alpha).__name__}")
    codes, scales = as_bytes("codes", codes, torch.float4_e2m1fn_x2), as_bytes("scales", scales, NVFP4.scale_dtype)
    if x_scales is not None:
        x, x_scales = as_bytes("x", x, torch.float4_e2m1fn_x2), as_bytes("x_scales", x_scales, NVFP4.scale_dtype)
    if out is None:
        out = x.new_empty(_out_shape(x, codes, ids), dtype=x.dtype if x_scales is None else torch.bfloat16)
    alphas, number = (alpha, 1.0) if isinstance(alpha, torch.Tensor) else (None, float(alpha))
    target = torch.empty_like(out) if torch.compiler.is_compiling() else out  # `outputs` says why
    _op(x, x_scales, codes, scales, alphas, number, ids, target)
    return out if target is out else out.copy_(target)


def _out_shape(x: torch.Tensor, codes: torch.Tensor, ids: torch.Tensor | None) -> tuple[int, ...]:
    check_shape("x", x, "M", "K")
    check_shape("codes", codes, *(() if ids is None else ("E",)), "N", "K/2")
    if ids is not None:
        check_shape("ids", ids, x.shape[0], "k", dtypes=INDICES)
    return *(x.shape[:1] if ids is None else ids.shape), codes.shape[-2]


def _check(
    x: torch.Tensor, x_scales: torch.Tensor | None, codes: torch.Tensor, scales: torch.Tensor,
    alphas: torch.Tensor | None, alpha: float, ids: torch.Tensor | None, out: torch.Tensor,
) -> None:  # fmt: skip
    shape = _out_shape(x, codes, ids)
    *stack, rows, code_bytes = codes.shape
    if 0 in codes.shape or 2 * code_bytes % NVFP4.block:
        raise ValueError(f"codes must have no size 0, and K a multiple of {NVFP4.block}, got {tuple(codes.shape)}")
    blocks = 2 * code_bytes // NVFP4.block
    check_shape("scales", scales, *stack, swizzled_bytes(rows, blocks))
    check_shape("x", x, "M", 2 * code_bytes if x_scales is None else code_bytes)
    check_devices(x=x, x_scales=x_scales, codes=codes, scales=scales, alpha=alphas, ids=ids, out=out)
    if x_scales is None:
        check_activations("x", x.dtype, x.is_cuda)
    else:
        check_shape("x_scales", x_scales, swizzled_bytes(x.shape[0], blocks))
    if alphas is not None:
        check_shape("alpha", alphas, *(alphas.shape if alphas.numel() == 1 else stack), dtypes=(torch.float32,))
    check_shape("out", out, *shape, dtypes=FLOATS)  # last, since a new one has x's dtype
    check_writable(out=out)


def _twin(x: torch.Tensor, x_scales: Any, codes: torch.Tensor, scales: torch.Tensor, *rest: Any) -> torch.Tensor:
    alphas, alpha, ids, _ = rest
    factor = alpha if alphas is None else alphas.reshape(-1)
    if ids is None:
        return reference.fp4_gemv(x, codes, scales, factor, x_scales=x_scales)
    return reference.grouped_fp4_gemv(x, codes, scales, factor, ids, x_scales=x_scales)


_SCHEMA = (
    "fp4_gemv(Tensor x, Tensor? x_scales, Tensor codes, Tensor scales, Tensor? alphas, float alpha, Tensor? ids, "
    "Tensor(a!) out) -> ()"
)
_op = define_kernel(_SCHEMA, _check, "gemm.swizzled_gemv.gemv", _twin)
