"""FP8 weights, which FP4 checkpoints use for some of their layers."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch


@dataclass(frozen=True, eq=False)
class Fp8Matrix:
    """A matrix [N, K] whose values are code * scale. One scale for the matrix or for each row is a block too."""

    codes: torch.Tensor  # float8_e4m3fn [N, K]
    scales: torch.Tensor  # float32 [ceil(N / rows), ceil(K / columns)]
    block: tuple[int, int]  # the rows and columns under one scale

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def dequantize(self) -> torch.Tensor:
        """The weights as float32 [N, K]."""
        factors = self.scales
        for axis, size in enumerate(self.codes.shape):
            if factors.shape[axis] not in (1, size):
                factors = factors.repeat_interleave(self.block[axis], axis).narrow(axis, 0, size)
        return self.codes.float() * factors

    def scales_under(self, block: tuple[int, int]) -> torch.Tensor:
        """The same scales for smaller blocks, none of which lies across two of its own."""
        return self._scales_at(*(range(0, size, step) for size, step in zip(self.shape, block, strict=True)))

    def part(self, rows: range, columns: range) -> Fp8Matrix:
        """Where the part does not begin with a block, or skips rows, the scales are repeated over smaller blocks."""
        block = list(self.block)
        for axis, span in enumerate((rows, columns)):
            if span[0] // block[axis] != span[-1] // block[axis]:
                block[axis] = math.gcd(block[axis], span.start) if span.step == 1 else 1
            elif len(span) < self.shape[axis]:
                block[axis] = len(span)
        codes = self.codes[rows.start : rows.stop : rows.step, columns.start : columns.stop : columns.step]
        return Fp8Matrix(codes, self._scales_at(rows[:: block[0]], columns[:: block[1]]), (block[0], block[1]))

    def _scales_at(self, *spans: range) -> torch.Tensor:
        rows, columns = (torch.arange(span.start, span.stop, span.step, device=self.scales.device) for span in spans)
        return self.scales[rows // self.block[0]][:, columns // self.block[1]]
