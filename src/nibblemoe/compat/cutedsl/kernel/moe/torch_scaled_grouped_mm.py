"""The scale layout of one matrix."""

import torch

from nibblemoe.compat.errors import naming
from nibblemoe.ops.checks import check_shape, check_tensors
from nibblemoe.ops.scales import swizzle_scales

__all__ = ["ceil_div", "pad_and_swizzle_single"]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@naming(scales="raw_scale_2d")
def pad_and_swizzle_single(raw_scale_2d: torch.Tensor) -> torch.Tensor:
    """Scales [R, C], padded with zeros to 128 rows and 4 columns, swizzled and flat."""
    check_tensors(raw_scale_2d=raw_scale_2d)
    check_shape("raw_scale_2d", raw_scale_2d, "R", "C")
    return swizzle_scales(raw_scale_2d)
