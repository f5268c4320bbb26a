"""FlashRT's grouped decode GEMV: NVFP4 weights [N, K/2] with flat, swizzled scales, all as uint8."""

import torch

from nibblemoe.compat.errors import naming
from nibblemoe.formats import NVFP4
from nibblemoe.formats.swizzle import swizzled_bytes
from nibblemoe.ops.checks import check_shape, check_tensors
from nibblemoe.ops.gemv import fp4_gemv, grouped_fp4_gemv
from nibblemoe.ops.quantize import quantize_fp4

__all__ = [
    "grouped_w4a4_gemv_bf16",
    "grouped_w4a4_gemv_from_bf16",
    "grouped_w4a16_gemv_bf16",
    "quantize_activations_nvfp4_bf16",
    "quantize_weights_nvfp4_bf16",
    "w4a16_decode_gemv_bf16",
]

_STACK = {"codes": "weight_stack", "scales": "sfb_stack", "alpha": "alpha_stack", "ids": "expert_idx"}


@naming(x="x_bf16", codes="weight_packed", scales="sfb")
def w4a16_decode_gemv_bf16(
    x_bf16: torch.Tensor,
    weight_packed: torch.Tensor,
    sfb: torch.Tensor,
    *,
    alpha: float = 1.0,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """alpha * W x, from [K] or [1, K] to [N]."""
    check_tensors(x_bf16=x_bf16, weight_packed=weight_packed)
    check_shape("weight_packed", weight_packed, "N", "K/2")
    rows, columns = weight_packed.shape[0], 2 * weight_packed.shape[1]
    if x_bf16.shape not in ((columns,), (1, columns)):
        raise ValueError(f"x_bf16 must be [{columns}] or [1, {columns}], got {tuple(x_bf16.shape)}")
    if out is None:
        return fp4_gemv(x_bf16.reshape(1, columns), weight_packed, sfb, alpha)[0]
    check_shape("out", out, rows)
    fp4_gemv(x_bf16.reshape(1, columns), weight_packed, sfb, alpha, out=out[None])
    return out


@naming(x="activations", **_STACK)
def grouped_w4a16_gemv_bf16(
    activations: torch.Tensor,
    weight_stack: torch.Tensor,
    sfb_stack: torch.Tensor,
    alpha_stack: torch.Tensor,
    expert_idx: torch.Tensor,
    *,
    n: int,
    w_stride: int | None = None,
    sfb_stride: int | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Each row of [slots, K] by its expert in `expert_idx` [slots], to [slots, n]. Strides count bytes."""
    if sfb_stride is None:
        raise RuntimeError("sfb_stride must be the bytes from one expert's scales to the next one's, got None")
    check_tensors(activations=activations, weight_stack=weight_stack, sfb_stack=sfb_stack)
    check_tensors(alpha_stack=alpha_stack, expert_idx=expert_idx)
    check_shape("activations", activations, "slots", "K")
    check_shape("alpha_stack", alpha_stack, "E")
    (slots, columns), experts = activations.shape, alpha_stack.shape[0]
    check_shape("expert_idx", expert_idx, slots)
    if weight_stack.ndim == 3:
        check_shape("weight_stack", weight_stack, "E", "N", columns // 2)
    size = n * columns // 2
    codes = _experts("weight_stack", weight_stack, experts, size, "w_stride", size if w_stride is None else w_stride)
    scales = _experts(
        "sfb_stack", sfb_stack, experts, swizzled_bytes(n, columns // NVFP4.block), "sfb_stride", sfb_stride
    )
    arguments = activations, codes.unflatten(1, (n, columns // 2)), scales, alpha_stack, expert_idx[:, None]
    if out is None:
        return grouped_fp4_gemv(*arguments)[:, 0]
    check_shape("out", out, slots, n)
    grouped_fp4_gemv(*arguments, out=out[:, None])
    return out


def _experts(name: str, stack: torch.Tensor, experts: int, size: int, stride_name: str, stride: int) -> torch.Tensor:
    """A view [experts, size] of a stack's bytes."""
    if stride < size:
        raise ValueError(f"{stride_name} must be at least one expert's {size} bytes, got {stride}")
    if stack.ndim > 1 and stack.stride(0) == stride:
        rows = stack.flatten(1)
    elif stack.ndim == 1 or stack.shape[0] == 1:
        rows = stack.flatten().unfold(0, min(size, stack.numel()), stride)
    else:
        raise ValueError(f"{stride_name} must be {stack.stride(0)}, the first stride of {name}, got {stride}")
    if rows.shape[0] < experts or rows.shape[1] < size:
        raise ValueError(f"{name} must hold {experts} experts of {size} bytes, got {tuple(stack.shape)}")
    return rows[:experts, :size]


@naming(x="activations", codes="packed", scales="sfa")
def quantize_activations_nvfp4_bf16(
    activations: torch.Tensor, *, packed: torch.Tensor | None = None, sfa: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """[M, K] to codes [M, K/2] and swizzled scales, with no global scale. Given buffers are filled and returned."""
    return _quantize(activations, packed, sfa)


@naming(x="weights", codes="packed", scales="sfb")
def quantize_weights_nvfp4_bf16(
    weights: torch.Tensor, *, packed: torch.Tensor | None = None, sfb: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The same for one matrix [N, K]."""
    return _quantize(weights, packed, sfb)


def _quantize(
    x: torch.Tensor, codes: torch.Tensor | None, scales: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    check_tensors(x=x)
    check_shape("x", x, "rows", "K")
    codes, filled, _ = quantize_fp4(x, global_scale="none", swizzled=True, codes=codes, scales=scales)
    return codes, filled.view(torch.uint8) if scales is None else scales


@naming(x="activations_packed", x_scales="sfa", **_STACK)
def grouped_w4a4_gemv_bf16(
    activations_packed: torch.Tensor,
    weight_stack: torch.Tensor,
    sfa: torch.Tensor,
    sfb_stack: torch.Tensor,
    alpha_stack: torch.Tensor,
    expert_idx: torch.Tensor,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Each row of codes [M, K/2] by each of its experts in `expert_idx` [M, top_k], to [M, top_k, N]."""
    check_tensors(sfa=sfa)
    return grouped_fp4_gemv(activations_packed, weight_stack, sfb_stack, alpha_stack, expert_idx, x_scales=sfa, out=out)


def grouped_w4a4_gemv_from_bf16(
    activations: torch.Tensor,
    weight_stack: torch.Tensor,
    sfb_stack: torch.Tensor,
    alpha_stack: torch.Tensor,
    expert_idx: torch.Tensor,
    *,
    packed: torch.Tensor | None = None,
    sfa: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`quantize_activations_nvfp4_bf16`, then `grouped_w4a4_gemv_bf16`."""
    packed, sfa = quantize_activations_nvfp4_bf16(activations, packed=packed, sfa=sfa)
    return grouped_w4a4_gemv_bf16(packed, weight_stack, sfa, sfb_stack, alpha_stack, expert_idx, out=out)
