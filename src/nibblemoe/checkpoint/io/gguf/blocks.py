"""Rows of a GGUF tensor, as FP4 codes and scales or as floating-point numbers.

    MXFP4  32 weights   one E8M0 scale, then 16 bytes; byte j holds weights j and j + 16
    NVFP4  64 weights   four E4M3 scales, then four runs of 8 bytes; byte j of a run holds weights j and j + 8

The codes are the standard ones, so only nibbles move: our byte j holds weights 2j and 2j + 1.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from gguf import GGML_QUANT_SIZES, dequantize

from nibblemoe.checkpoint.errors import blaming
from nibblemoe.checkpoint.io.gguf.header import GgufTensor
from nibblemoe.checkpoint.io.tensors import DTYPES
from nibblemoe.formats.spec import FORMATS, NVFP4, Format

PLAIN = ("F32", "F16", "BF16", "F64")


@dataclass(frozen=True)
class Rows:
    """Of a tensor that is taken as one matrix, with all its axes but the last made into rows."""

    tensor: GgufTensor
    span: range
    scale: Rows | None = None  # multiplies them, with element `expert` if it has more than one
    expert: int = 0

    @staticmethod
    def of(tensor: GgufTensor, scale: GgufTensor | None = None) -> Rows:
        return Rows(tensor, range(math.prod(tensor.shape[:-1])), Rows.of(scale) if scale else None)

    def __getitem__(self, part: slice) -> Rows:
        return replace(self, span=self.span[part])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.span), self.tensor.shape[-1]

    @property
    def position(self) -> int:
        return self.tensor.position + self.span.start * self.tensor.row_bytes

    @property
    def format(self) -> Format | None:
        """If they can stay packed. Our MXFP4 has no global scale."""
        format = FORMATS.get(self.tensor.type.name.lower())
        return format if format is NVFP4 or self.scale is None else None

    @property
    def dtype(self) -> str:
        """That of `values`."""
        return self.tensor.type.name if self.tensor.type.name in PLAIN and self.scale is None else "F32"

    def values(self) -> torch.Tensor:
        data, kind = self._bytes(), self.tensor.type
        if kind.name in PLAIN:
            values = data.view(DTYPES[kind.name])
        else:
            with blaming(str(self.tensor), NotImplementedError):
                values = torch.from_numpy(dequantize(data.numpy(), kind))
        return values if self.scale is None else values.float() * self.factor()

    def factor(self) -> torch.Tensor:
        if self.scale is None:  # the converter leaves out scales that are all one
            return torch.ones((), dtype=torch.float32, device="cpu")
        factors = self.scale.values().flatten().float()
        return factors[self.expert % len(factors)].clone()

    def codes(self) -> torch.Tensor:
        assert self.format is not None
        runs = self._blocks()[1].unflatten(-1, (-1, self.format.block // 2))
        even, odd = runs[..., 0::2], runs[..., 1::2]
        return torch.cat([(even & 0x0F) | (odd << 4), (even >> 4) | (odd & 0xF0)], -1).flatten(1)

    def scales(self) -> torch.Tensor:
        scales = self._blocks()[0].flatten(1).clone(memory_format=torch.contiguous_format)
        # ggml pays the sign no heed, and takes E4M3's NaN for zero.
        return scales.masked_fill(scales == 0x7F, 0) & 0x7F if self.format is NVFP4 else scales

    def _blocks(self) -> tuple[torch.Tensor, ...]:
        weights, size = GGML_QUANT_SIZES[self.tensor.type]
        return self._bytes().view(len(self.span), -1, size).split([size - weights // 2, weights // 2], -1)

    def _bytes(self) -> torch.Tensor:
        tensor = self.tensor
        assert tensor.opened is not None
        data = tensor.opened.read(self.position, len(self.span) * tensor.row_bytes, str(tensor))
        return data.view(len(self.span), -1)
