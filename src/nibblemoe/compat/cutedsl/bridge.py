"""Quantisers that return `float4_e2m1fn_x2` codes and plain scales, and the assembly of scales by expert."""

from collections.abc import Sequence

import torch

from nibblemoe.compat.errors import check_equal, naming
from nibblemoe.formats import NVFP4
from nibblemoe.formats.swizzle import padded_columns
from nibblemoe.ops.checks import check_devices, check_shape, check_tensors
from nibblemoe.ops.quantize import quantize_fp4
from nibblemoe.ops.scales import swizzle_scales

__all__ = ["assemble_scales_2d_side", "quantize_activation_nvfp4", "quantize_to_nvfp4", "quantize_weight_to_nvfp4"]


@naming(x="x_bf16")
def quantize_to_nvfp4(x_bf16: torch.Tensor, block_size: int = 16) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """[..., K] to codes [..., K/2], scales [..., K/16], and one global scale, which multiplies them."""
    codes, scales, global_scale = _quantize(x_bf16, "dynamic", block_size)
    return codes.view(torch.float4_e2m1fn_x2), scales, global_scale


@naming(x="x_bf16")
def quantize_activation_nvfp4(
    x_bf16: torch.Tensor, global_scale: torch.Tensor | float, block_size: int = 16
) -> tuple[torch.Tensor, torch.Tensor]:
    """[..., K] to codes and scales under a given global scale."""
    if isinstance(global_scale, torch.Tensor) and global_scale.numel() == 1:
        global_scale = global_scale.reshape(())
    codes, scales, _ = _quantize(x_bf16, global_scale, block_size)
    return codes.view(torch.float4_e2m1fn_x2), scales


@naming(x="w_bf16")
def quantize_weight_to_nvfp4(
    w_bf16: torch.Tensor, block_size: int = 16
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """[K, N] to codes [K/2, N], scales [K/16, N] and a global scale."""
    check_tensors(w_bf16=w_bf16)
    if w_bf16.ndim != 2 or w_bf16.shape[0] % NVFP4.block:
        raise ValueError(f"w_bf16 must be [K, N] with K a multiple of {NVFP4.block}, got {tuple(w_bf16.shape)}")
    codes, scales, global_scale = _quantize(w_bf16.T, "dynamic", block_size)
    return codes.T.contiguous().view(torch.float4_e2m1fn_x2), scales.T.contiguous(), global_scale


def _quantize(
    x: torch.Tensor, global_scale: torch.Tensor | float | str, block_size: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """As one matrix, however many dimensions x has."""
    check_tensors(x=x)
    check_equal("block_size", block_size, NVFP4.block, "that of NVFP4")
    if x.ndim == 0 or x.shape[-1] % NVFP4.block:
        raise ValueError(f"x must be [..., K] with K a multiple of {NVFP4.block}, got {tuple(x.shape)}")
    codes, scales, used = quantize_fp4(x[None].flatten(0, -2), global_scale=global_scale)
    return codes.view(*x.shape[:-1], codes.shape[1]), scales.view(*x.shape[:-1], scales.shape[1]), used


def assemble_scales_2d_side(raw_scales: Sequence[torch.Tensor]) -> torch.Tensor:
    """Each expert's scales [M_e, C], padded and swizzled, end to end: [sum of padded rows, padded C]."""
    parts = {f"raw_scales[{index}]": part for index, part in enumerate(raw_scales)}
    if not parts:
        raise ValueError("raw_scales must hold the scales of at least one expert, got none")
    check_tensors(**parts)
    check_devices(**parts)
    check_shape("raw_scales[0]", raw_scales[0], "M", "C")
    columns = raw_scales[0].shape[1]
    for name, part in parts.items():
        check_shape(name, part, "M", columns, dtypes=[NVFP4.scale_dtype])
    joined = torch.cat([swizzle_scales(part).view(torch.uint8) for part in raw_scales])
    return joined.view(-1, padded_columns(columns)).view(NVFP4.scale_dtype)
