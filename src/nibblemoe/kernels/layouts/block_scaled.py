"""The weight layout of the block-scaled tensor cores (sm_100, sm_120), and its inverse.

An expert is uint8 [rows * K / 2 + rows * K / block]: canonical codes, then scales, both row by row. Rows and K are
padded by zeros to multiples of 128. Gate and up rows alternate. Those tensor cores read E4M3 scales without a sign,
so a scale's sign moves into its codes.
"""

import torch
from torch.nn import functional

from nibblemoe.formats import NVFP4, Fp4Tensor
from nibblemoe.kernels.spec import Geometry, Packed

TILE = 128


def padded(size: int) -> int:
    return -(-size // TILE) * TILE


class BlockScaledLayout:
    full_range = False

    def __init__(self, geometry: Geometry, device: torch.device):
        self.geometry = geometry
        self._rows, self._columns = padded(geometry.rows), padded(geometry.columns)
        self._device = device

    def allocate(self, biased: bool) -> Packed:
        geometry, device = self.geometry, self._device
        experts, rows = geometry.experts, geometry.matrices * self._rows
        size = rows * (self._columns // 2 + self._columns // geometry.format.block)
        return Packed(
            torch.empty(experts, size, dtype=torch.uint8, device=device),
            torch.empty(experts, geometry.matrices, dtype=torch.float32, device=device),
            torch.empty(experts, rows, dtype=torch.float32, device=device) if biased else None,
        )

    def write(self, packed: Packed, experts: slice, weight: Fp4Tensor, bias: torch.Tensor | None) -> None:
        codes, scales = weight.codes, weight.scales.view(torch.uint8)
        if self.geometry.format == NVFP4:
            codes = (codes.unflatten(-1, (-1, NVFP4.block // 2)) ^ ((scales >> 7) * 0x88)[..., None]).flatten(-2)
            scales = scales & 0x7F
        for target, source in zip(self._parts(packed, experts), (codes, scales, bias), strict=True):
            if target is not None and source is not None:
                source = source.reshape(*weight.shape[:3], -1)
                spare = 0, target.shape[3] - source.shape[3], 0, self._rows - self.geometry.rows
                target.copy_(functional.pad(source, spare))
        packed.factors[experts] = weight.global_scale

    def read(self, packed: Packed, experts: slice) -> tuple[Fp4Tensor, torch.Tensor | None]:
        (codes, scales, bias), spec = self._parts(packed, experts), self.geometry.format
        rows, columns = self.geometry.rows, self.geometry.columns
        scales = scales[:, :, :rows, : columns // spec.block].view(spec.scale_dtype)
        weight = Fp4Tensor(codes[:, :, :rows, : columns // 2], scales, packed.factors[experts])
        return weight, None if bias is None else bias[:, :, :rows, 0]

    def _parts(self, packed: Packed, experts: slice) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """Views [n, matrices, padded rows, any] of the codes, the scales and the bias."""

        def matrices(flat: torch.Tensor) -> torch.Tensor:
            return flat.unflatten(1, (self._rows, self.geometry.matrices, -1)).transpose(1, 2)

        code_bytes = self.geometry.matrices * self._rows * self._columns // 2
        codes, scales = packed.weights[experts].tensor_split([code_bytes], 1)
        return matrices(codes), matrices(scales), None if packed.bias is None else matrices(packed.bias[experts])
