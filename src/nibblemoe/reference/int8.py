"""How w4i8 rounds a GEMM's input. The weights stay as they are."""

import torch

_BLOCK = 16


def int8_rows(rows: torch.Tensor) -> torch.Tensor:
    """Float32 rows, each 16 values rounded to whole multiples of their largest magnitude over 127.

    That scale is first rounded up to bfloat16. A block that holds NaN or inf becomes NaN.
    """
    blocks = rows.unflatten(-1, (-1, _BLOCK))
    largest = blocks.abs().amax(-1, keepdim=True)
    scales = ((largest * (1 / 127)).view(torch.int32) + 0xFFFF & ~0xFFFF).view(torch.float32).clamp(min=2.0**-125)
    return ((blocks / scales).round() * scales.where(largest.isfinite(), torch.nan)).flatten(-2)
