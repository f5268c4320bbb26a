"""Where each device keeps the codes and scales of packed weights. Every layout has an inverse."""

from typing import Protocol

import torch

from nibblemoe.formats import Fp4Tensor
from nibblemoe.kernels.spec import Packed


class Layout(Protocol):
    """One GEMM's weights on one device. It is made from a `Geometry` and that device."""

    full_range: bool  # turns true when a written expert needs it

    def allocate(self, biased: bool) -> Packed: ...

    def write(self, packed: Packed, experts: slice, weight: Fp4Tensor, bias: torch.Tensor | None) -> None:
        """Store `weight` [n, matrices, N, K] and `bias` [n, matrices, N], which are on this device."""

    def read(self, packed: Packed, experts: slice) -> tuple[Fp4Tensor, torch.Tensor | None]:
        """What `write` stored, with every weight's value unchanged."""
