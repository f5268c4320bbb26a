"""What the adapters that own NVFP4 weights share."""

import torch

from nibblemoe.formats import NVFP4
from nibblemoe.formats.rounding import CODE_MAX, E4M3_MAX
from nibblemoe.ops.checks import check_dtype, check_shape, check_tensors

UNCALIBRATED = 1 / (CODE_MAX * E4M3_MAX)  # what an activation scale reads before it is set


def check_stored(
    codes_name: str, codes: torch.Tensor, shape: tuple[int, ...], scales_name: str, scales: torch.Tensor, k_axis: int
) -> None:
    """Codes of `shape`, packed along `k_axis`, and their plain scales."""
    check_tensors(**{codes_name: codes, scales_name: scales})
    check_dtype(codes_name, codes, [torch.float4_e2m1fn_x2, torch.uint8])
    check_shape(codes_name, codes, *shape)
    blocks = list(shape)
    blocks[k_axis] //= NVFP4.block // 2
    check_dtype(scales_name, scales, [NVFP4.scale_dtype])
    check_shape(scales_name, scales, *blocks)
