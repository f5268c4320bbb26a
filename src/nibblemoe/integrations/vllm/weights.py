"""From the parameters that vLLM's loader fills to canonical weights.

`w13_*` holds each expert's gate rows and up rows, or its up rows alone, and `w2_*` holds its down matrix. The rest of a
parameter's name is a field of the layer's scheme.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from nibblemoe.checkpoint.errors import CheckpointError, ranges
from nibblemoe.checkpoint.layout import row_slices
from nibblemoe.checkpoint.schemes import BIAS, Fp4Scheme, Tensors
from nibblemoe.formats import MXFP4


@dataclass(frozen=True)
class LoadedWeights:
    """A view of one of vLLM's layers. With `interleaved`, gate rows and up rows alternate."""

    layer: nn.Module
    scheme: Fp4Scheme
    gated: bool
    interleaved: bool

    def mark(self) -> None:
        """Fill the parameters with values that no exporter fills a matrix with, and that add nothing as padding.

        vLLM does not check that a quantized checkpoint is complete, and would run on whatever its memory held.
        """
        for _, _, bits, mark in self._marks():
            bits.fill_(mark)

    def check_complete(self, expert_ids: list[int]) -> None:
        """`expert_ids` are the checkpoint's numbers for this rank's experts."""
        for matrix, field, bits, mark in self._marks():
            lowest = highest = bits
            while lowest.ndim > 1:
                lowest, highest = lowest.amin(-1), highest.amax(-1)
            if slots := ((lowest == mark) & (highest == mark)).nonzero().flatten().tolist():
                raise CheckpointError(
                    f"{self.layer.layer_name}: vLLM loaded no {field} for the {matrix} projection of expert "
                    f"{ranges(expert_ids[slot] for slot in slots)}: the checkpoint lacks it, or vLLM does not know "
                    "it by the name that it has there"
                )

    def arguments(self) -> dict[str, Any]:
        """The tensors for `Fp4Experts`. They share the parameters' memory."""
        arguments: dict[str, Any] = {"gate": None}
        for matrix, tensors in self._matrices().items():
            arguments |= {matrix: self.scheme.decode(tensors), f"{matrix}_bias": tensors.get(BIAS)}
        return arguments

    def release(self) -> None:
        """Free every parameter that the loader filled. They stay, empty, as vLLM's own methods leave theirs."""
        for name, parameter in self.layer.named_parameters(recurse=False):
            if name.startswith(("w13_", "w2_")):
                parameter.data = parameter.data.new_empty(0)

    def _matrices(self) -> dict[str, Tensors]:
        """Each matrix's fields, as views [E, ...]."""
        w13, w2 = self._fields("w13"), self._fields("w2")
        parts = row_slices("gate_up" if self.gated else "up", w13[self.scheme.weight].shape[1] // 2, self.interleaved)
        matrices = {}
        for index, (matrix, rows) in enumerate(parts.items()):
            matrices[matrix] = {
                field: tensor[:, index if field == self.scheme.global_scale else rows] for field, tensor in w13.items()
            }
        return matrices | {"down": w2}

    def _fields(self, stem: str) -> Tensors:
        parameters = {field: getattr(self.layer, f"{stem}_{field}", None) for field in (*self.scheme.dtypes, BIAS)}
        return {field: parameter.data for field, parameter in parameters.items() if parameter is not None}

    def _marks(self) -> Iterator[tuple[str, str, torch.Tensor, int]]:
        """Each matrix's fields, with their bits and their mark.

        The mark is the sign bit alone: minus zero, or for codes plus and minus zero in turn. E8M0 has no zero.
        """
        for matrix, tensors in self._matrices().items():
            for field, tensor in tensors.items():
                integer = {1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.element_size()]
                tiny = field == self.scheme.scales and self.scheme.format == MXFP4
                yield matrix, field, tensor.view(integer), 1 if tiny else torch.iinfo(integer).min
