"""The steps of plain rounding: a scale for each block from its largest value, and the nearest code for each weight.

The order of the float32 operations is part of the result: NVFP4 follows ModelOpt and MXFP4 follows
compressed-tensors. Every divisor is a tensor on the weights' device, because CUDA turns division by a Python number
into multiplication by its reciprocal, which rounds differently.
"""

import torch

from nibblemoe.formats.spec import MAGNITUDES

CODE_MAX = MAGNITUDES[-1]
E4M3_MIN, E4M3_MAX = 2.0**-9, 448.0
E8M0_MAX_BYTE = 252  # the last byte under which code 6 is a finite float32
CARRIER = 2.0**22  # a float32 that is this many times a power of two keeps only halves of that power
_EXPONENT_BITS = 0x7F800000


def one_if_zero(scale: torch.Tensor) -> torch.Tensor:
    return torch.where(scale == 0, 1.0, scale)


def e4m3_scales(block_max: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    """The scales that bring each block's largest value nearest to code 6."""
    scale = one_if_zero(block_max / (CODE_MAX * global_scale))
    return scale.clamp_(E4M3_MIN, E4M3_MAX).to(torch.float8_e4m3fn)


def e8m0_scales(block_max: torch.Tensor) -> torch.Tensor:
    """2^(floor(log2(max)) - 2), doubled when the maximum's mantissa is 1.75 or more."""
    # A quarter added to the mantissa carries into the exponent field from 1.75 on.
    exponent = (block_max.view(torch.int32) + (1 << 21)) >> 23
    return (exponent - 2).clamp_(0, E8M0_MAX_BYTE).to(torch.uint8).view(torch.float8_e8m0fnu)


def nearest_codes(values: torch.Tensor) -> torch.Tensor:
    """E2M1 codes with ties to even. A negative value keeps its sign even when it rounds to zero."""
    size = values.abs().clamp_(max=CODE_MAX)
    # Codes are 0.5 apart up to 2, 1 apart up to 4 and then 2 apart: the least of three lines, each rounded.
    index = (size * 2).round_().minimum(size.round().add_(2)).minimum((size * 0.5).round_().add_(4))
    return index.to(torch.uint8) | (values < 0).to(torch.uint8) << 3


def nearest_values(values: torch.Tensor) -> torch.Tensor:
    """What the `nearest_codes` of float32 `values` stand for."""
    binade = (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32).clamp_(1, 4)
    # Half as much again keeps the sum in the carrier's binade, whatever the value's sign.
    return values.add(binade, alpha=1.5 * CARRIER).sub_(binade, alpha=1.5 * CARRIER).clamp_(-CODE_MAX, CODE_MAX)
