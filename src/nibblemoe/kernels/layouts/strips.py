"""The CPU's layout, in which a vector's lanes are rows.

A matrix is cut into strips of 16 rows, and a strip into its blocks. One block of one strip is

    [word of row 0 .. word of row 15] x (block / 8), then [scale byte of row 0 .. scale byte of row 15]

where a word is 8 codes of one row. So one load, a shift and a table look-up give a column of 16 weights.
"""

import ctypes
import mmap
import sys

import torch
from torch.nn import functional

from nibblemoe.formats import Format, Fp4Tensor
from nibblemoe.kernels.spec import Geometry, Packed

STRIP_ROWS = 16
WORD_CODES = 8
_HUGE_PAGE = 2 << 20


def block_bytes(format: Format) -> int:
    """The size of one block of one strip."""
    return STRIP_ROWS * (format.block // 2 + 1)


def stored_shape(geometry: Geometry) -> tuple[int, ...]:
    strips, blocks = -(-geometry.rows // STRIP_ROWS), geometry.columns // geometry.format.block
    return geometry.experts, geometry.matrices, strips, blocks, block_bytes(geometry.format)


def unpack(stored: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """[..., strips, blocks, bytes] to the codes [..., rows, K/2] and the scale bytes [..., rows, blocks]."""
    words, scales = _by_row(stored)
    return words.contiguous().flatten(-2).flatten(-3, -2).view(torch.uint8), scales.flatten(-3, -2)


def _by_row(stored: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Views: the words as int32 [..., strips, 16, blocks, block / 8], and the scales as [..., strips, 16, blocks]."""
    words = stored[..., :-STRIP_ROWS].view(torch.int32).unflatten(-1, (-1, STRIP_ROWS))
    return words.movedim(-1, -3), stored[..., -STRIP_ROWS:].mT


def _on_huge_pages(fresh: torch.Tensor) -> torch.Tensor:
    """Ask Linux for them, as NumPy does for its arrays. A token then reads the weights about a tenth faster."""
    if sys.platform == "linux" and type(fresh) is torch.Tensor and fresh.is_cpu and fresh.nbytes >= 2 * _HUGE_PAGE:
        skipped = -fresh.data_ptr() % mmap.PAGESIZE
        span = ctypes.c_void_p(fresh.data_ptr() + skipped), ctypes.c_size_t(fresh.nbytes - skipped - mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(*span, mmap.MADV_HUGEPAGE)
    return fresh


class StripLayout:
    """uint8 [E, matrices, strips, blocks, bytes]. The last strip is filled up with rows of zeros."""

    full_range = False

    def __init__(self, geometry: Geometry, device: torch.device):
        self.geometry = geometry
        self._device = device

    def allocate(self, biased: bool) -> Packed:
        geometry, device = self.geometry, self._device
        shape = geometry.experts, geometry.matrices, geometry.rows
        return Packed(
            _on_huge_pages(torch.empty(stored_shape(geometry), dtype=torch.uint8, device=device)),
            torch.empty(shape[:2], dtype=torch.float32, device=device),
            torch.empty(shape, dtype=torch.float32, device=device) if biased else None,
        )

    def write(self, packed: Packed, experts: slice, weight: Fp4Tensor, bias: torch.Tensor | None) -> None:
        for target, source in zip(_by_row(packed.weights[experts]), (weight.codes, weight.scales), strict=True):
            padded = functional.pad(source.view(torch.uint8), (0, 0, 0, -self.geometry.rows % STRIP_ROWS))
            target.copy_(padded.flatten().view(target.dtype).view(target.shape))
        packed.factors[experts] = weight.global_scale
        if packed.bias is not None and bias is not None:
            packed.bias[experts] = bias

    def read(self, packed: Packed, experts: slice) -> tuple[Fp4Tensor, torch.Tensor | None]:
        codes, scales = (part[..., : self.geometry.rows, :] for part in unpack(packed.weights[experts]))
        weight = Fp4Tensor(codes, scales.view(self.geometry.format.scale_dtype), packed.factors[experts])
        return weight, None if packed.bias is None else packed.bias[experts]
