"""What the rounding of routed experts and of dense matrices have in common."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from nibblemoe.checkpoint.export.calibrator import PartReport
from nibblemoe.checkpoint.export.rounder import Group, largest_in, read_largest, read_matrix, shared_largest
from nibblemoe.checkpoint.read import StoredMatrix
from nibblemoe.formats import Format, Fp4Tensor
from nibblemoe.formats.input_scale import LEAST_CALIBRATED
from nibblemoe.formats.rounding import CODE_MAX, E4M3_MAX

HELD_OUT = 32  # the last of each so many tokens is kept from the rounding, to measure its error


def key_of(matrix: StoredMatrix) -> str:
    """Names a matrix as it is stored, which may be both gate and up."""
    return matrix.weight.name if matrix.expert is None else f"{matrix.weight.name}[{matrix.expert}]"


def is_held_out(tokens: torch.Tensor) -> torch.Tensor:
    return tokens % HELD_OUT == HELD_OUT - 1


@dataclass
class Results:
    """Of one layer, on the host."""

    weights: dict[str, Fp4Tensor] = field(default_factory=dict)
    input_scales: dict[str, float] = field(default_factory=dict)
    parts: list[PartReport] = field(default_factory=list)

    def set_input_scale(self, keys: Iterable[str], largest: float) -> None:
        self.input_scales |= dict.fromkeys(keys, max(largest / (CODE_MAX * E4M3_MAX), LEAST_CALIBRATED))


class Wanted:
    """The matrices that the export rounds, and the global scales that it would give them."""

    def __init__(self, groups: Iterable[Group], format: Format, device: torch.device):
        self.format, self.device = format, device
        self.groups = {key_of(matrix): group for group in groups for matrix in group}
        self._largest: dict[int, torch.Tensor] = {}

    def read(self, matrices: Sequence[StoredMatrix]) -> tuple[torch.Tensor, torch.Tensor]:
        """Their rows as one float32 matrix, and the weight that its global scale must reach."""
        values = [read_matrix(matrix, self.device).float() for matrix in matrices]
        largest = shared_largest(list(map(largest_in, matrices, values)))
        group = self.groups.get(key_of(matrices[0]), ())
        if not set(map(key_of, group)) <= set(map(key_of, matrices)):
            if id(group) not in self._largest:
                self._largest[id(group)] = read_largest(group, self.device)
            largest = self._largest[id(group)]
        return torch.cat(values), largest


def relative_error(output: torch.Tensor, exact: torch.Tensor) -> float:
    error, size = (torch.linalg.vector_norm(each, dtype=torch.float64).item() for each in (output - exact, exact))
    return error / size if size else 0.0


def largest_input(rows: torch.Tensor) -> torch.Tensor:
    return torch.stack(rows.aminmax()).abs().max()


def check_inputs(module: str, largest: float) -> None:
    """The squares of the inputs, summed over the tokens, must fit in float32."""
    if not math.isfinite(largest) or largest > 1e15:
        raise ValueError(f"{module}: meets values of {largest:g} on this text, so it cannot be calibrated")
