"""Where an export's FP4 matrices come from: their own values, or the results of a calibration."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from nibblemoe.checkpoint.read import StoredMatrix
from nibblemoe.checkpoint.schemes import UNQUANTIZED
from nibblemoe.formats import Format, Fp4Tensor
from nibblemoe.formats.fp8 import Fp8Matrix
from nibblemoe.quantization.weights import largest_weights, quantize_under

Group = tuple[StoredMatrix, ...]  # that share a global scale
Rounded = tuple[Fp4Tensor, torch.Tensor | None]  # with the scale of its input, if that is to be written

_NEGLIGIBLE = 2.0**-100  # a matrix below this is stored as zeros, since its global scale may have no reciprocal


@dataclass(frozen=True)
class Rounder:
    """Rounds by one of the methods that need only the weights."""

    method: str
    input_scales: bool = False

    def rounded(self, group: Group, format: Format, device: torch.device) -> Iterator[Rounded]:
        """Reads each matrix twice, first for the global scale, rather than hold them all."""
        largest = read_largest(group, device)
        for matrix in group:
            yield quantize_under(read_matrix(matrix, device), largest, format, self.method), None


def read_matrix(matrix: StoredMatrix, device: torch.device) -> torch.Tensor:
    """Not yet known to be finite. FP8 is expanded where it is rounded, so that a quarter of the bytes travel."""
    if matrix.scheme is UNQUANTIZED:
        return matrix.read_field(UNQUANTIZED.weight).to(device).contiguous()
    weight = matrix.decoded()
    assert isinstance(weight, Fp8Matrix)
    return Fp8Matrix(weight.codes.to(device), weight.scales.to(device), weight.block).dequantize().contiguous()


def read_largest(group: Group, device: torch.device) -> torch.Tensor:
    return shared_largest([largest_in(matrix, read_matrix(matrix, device)) for matrix in group])


def shared_largest(each: Sequence[torch.Tensor]) -> torch.Tensor:
    """The weight that a group's global scale must reach, from those of its matrices."""
    largest = torch.stack(list(each)).max()
    return largest.where(largest >= _NEGLIGIBLE, 0)


def largest_in(matrix: StoredMatrix, values: torch.Tensor) -> torch.Tensor:
    largest = largest_weights(values)
    if not largest.isfinite():
        where = "it" if matrix.expert is None else f"expert {matrix.expert}"
        raise matrix.weight.error(f"cannot be quantised: {where} holds NaN or inf")
    return largest
