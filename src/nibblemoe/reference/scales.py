"""Block scales to and from the layout of `formats.swizzle`. Padding is zeros."""

from itertools import pairwise

import torch
from torch.nn import functional

from nibblemoe.formats.swizzle import assembled_rows, padded_columns, padded_rows


def swizzle_scales(scales: torch.Tensor) -> torch.Tensor:
    """[..., R, C] to [..., S]."""
    *stack, rows, columns = scales.shape
    height, width = padded_rows(rows), padded_columns(columns)
    padded = functional.pad(scales.view(torch.uint8), (0, width - columns, 0, height - rows))
    tiles = padded.reshape(*stack, height // 128, 4, 32, width // 4, 4).transpose(-4, -2)
    return tiles.reshape(*stack, height * width).view(scales.dtype)


def unswizzle_scales(swizzled: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """[..., S] to [..., rows, columns]."""
    stack, height, width = swizzled.shape[:-1], padded_rows(rows), padded_columns(columns)
    tiles = swizzled.view(torch.uint8).reshape(*stack, height // 128, width // 4, 32, 4, 4).transpose(-4, -2)
    return tiles.reshape(*stack, height, width)[..., :rows, :columns].view(swizzled.dtype)


def assemble_scales(scales: torch.Tensor, offsets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows offsets[e] to offsets[e + 1] of [M, C], swizzled by themselves and laid end to end; and where each starts.

    An offset is clamped to [0, M], and raised to the one before it.
    """
    (rows, columns), starts = scales.shape, [0]
    out = scales.new_zeros(assembled_rows(rows, len(offsets) - 1), padded_columns(columns), dtype=torch.uint8)
    for first, end in pairwise(offsets.clamp(0, rows).cummax(0).values.tolist()):
        starts.append(starts[-1] + padded_rows(end - first))
        out[starts[-2] : starts[-1]].view(-1).copy_(swizzle_scales(scales.view(torch.uint8)[first:end]))
    return out.view(scales.dtype), offsets.new_tensor(starts, dtype=torch.int32)
