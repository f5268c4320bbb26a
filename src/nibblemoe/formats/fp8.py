"""FP8 weights, which FP4 checkpoints use for some of their dense layers."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, eq=False)
class Fp8Matrix:
    """A matrix [N, K] whose values are code * scale. One scale for the matrix or for each row is a block too."""

    codes: torch.Tensor  # float8_e4m3fn [N, K]
    scales: torch.Tensor  # float32 [ceil(N / rows), ceil(K / columns)]
    block: tuple[int, int]  # the rows and columns under one scale

    def dequantize(self) -> torch.Tensor:
        """The weights as float32 [N, K]."""
        factors = self.scales
        for axis, size in enumerate(self.codes.shape):
            if factors.shape[axis] not in (1, size):
                factors = factors.repeat_interleave(self.block[axis], axis).narrow(axis, 0, size)
        return self.codes.float() * factors
