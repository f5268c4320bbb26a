"""Rounding to FP4 without waiting for the device, so a value that is not finite marks its block and raises nothing."""

import torch

from nibblemoe.formats import NVFP4, Format, Fp4Tensor
from nibblemoe.formats.rounding import CODE_MAX, E4M3_MAX, e4m3_scales, e8m0_scales, nearest_codes, one_if_zero
from nibblemoe.formats.spec import format_named, join_nibbles
from nibblemoe.reference.scales import swizzle_scales


def quantize_fp4(
    x: torch.Tensor,
    format: str = "nvfp4",
    *,
    global_scale: torch.Tensor | float | str = "dynamic",
    swizzled: bool = False,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """x [..., R, K] to codes [..., R, K/2], block scales, and a global scale [...] for each matrix."""
    spec, values = format_named(format), x.float()
    if not isinstance(global_scale, str):
        factor = torch.as_tensor(global_scale, dtype=torch.float32, device=x.device).expand(x.shape[:-2]).clone()
    elif global_scale == "dynamic" and spec is NVFP4 and x.numel():
        factor = _dynamic_scale(values.flatten(-2))
    else:
        factor = values.new_ones(x.shape[:-2])
    codes, scales = _round_blocks(values, spec, factor[..., None, None])
    return codes, swizzle_scales(scales) if swizzled else scales, factor


def fp4_rows(rows: torch.Tensor, format: str, input_scale: torch.Tensor | None = None) -> torch.Tensor:
    """Float32 rows as w4a4 rounds them. Without an input scale, each row of NVFP4 takes a dynamic one of its own."""
    spec = format_named(format)
    factor = _dynamic_scale(rows) if spec is NVFP4 else rows.new_ones(len(rows))
    if input_scale is not None:
        factor = input_scale.to(rows).expand(len(rows))
    codes, scales = _round_blocks(rows, spec, factor[:, None])
    return Fp4Tensor(codes[:, None], scales[:, None], factor).dequantize()[:, 0]


def _dynamic_scale(rows: torch.Tensor) -> torch.Tensor:
    largest = rows.abs().nan_to_num(torch.inf, torch.inf).amax(-1)
    return one_if_zero(largest / largest.new_tensor(CODE_MAX * E4M3_MAX))


def _round_blocks(values: torch.Tensor, spec: Format, factor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A block that holds NaN or inf, or whose global scale is not positive and finite, is zeros under a NaN scale."""
    blocks = values.unflatten(-1, (values.shape[-1] // spec.block, spec.block))
    largest = blocks.abs().amax(-1)
    sound = (largest < torch.inf) & (factor > 0) & (factor < torch.inf)
    scales = e4m3_scales(largest, factor) if spec is NVFP4 else e8m0_scales(largest)
    codes = nearest_codes(blocks / one_if_zero(scales.float() * factor)[..., None])
    scale_bytes = scales.view(torch.uint8).where(sound, spec.nan_bits)
    return join_nibbles(codes.where(sound[..., None], 0).flatten(-2)), scale_bytes.view(spec.scale_dtype)
