"""From the parameters that vLLM's loader fills to canonical weights.

`w13_*` holds each expert's gate rows and up rows, or its up rows alone, and `w2_*` holds its down matrix.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from nibblemoe.checkpoint.errors import CheckpointError, ranges
from nibblemoe.formats import Fp4Tensor
from nibblemoe.formats.spec import MXFP4, NVFP4, Format


@dataclass(frozen=True)
class Dialect:
    format: Format
    global_scale: str | None = None  # the end of its parameters' names
    reciprocal: bool = False  # the global scale divides


MODELOPT_NVFP4 = Dialect(NVFP4, "weight_scale_2")
COMPRESSED_NVFP4 = Dialect(NVFP4, "weight_global_scale", reciprocal=True)
ANY_MXFP4 = Dialect(MXFP4)


@dataclass(frozen=True)
class LoadedWeights:
    """A view of one of vLLM's layers. With `interleaved`, gate rows and up rows alternate."""

    layer: nn.Module
    dialect: Dialect
    gated: bool
    interleaved: bool

    def mark(self) -> None:
        """Fill the parameters with values that no exporter fills a matrix with, and that add nothing as padding.

        vLLM does not check that a quantized checkpoint is complete, and would run on whatever its memory held.
        """
        for _, field, _, tensor in self._parts():
            bits, mark = self._bits_and_mark(field, tensor)
            bits.fill_(mark)

    def check_complete(self, expert_ids: list[int]) -> None:
        """`expert_ids` are the checkpoint's numbers for this rank's experts."""
        for matrix, field, name, tensor in self._parts():
            bits, mark = self._bits_and_mark(field, tensor)
            lowest = highest = bits
            while lowest.ndim > 1:
                lowest, highest = lowest.amin(-1), highest.amax(-1)
            if slots := ((lowest == mark) & (highest == mark)).nonzero().flatten().tolist():
                raise CheckpointError(
                    f"{self.layer.layer_name}: vLLM loaded no {name} for the {matrix} projection of expert "
                    f"{ranges(expert_ids[slot] for slot in slots)}: the checkpoint lacks it, or vLLM does not know "
                    "it by the name that it has there"
                )

    def arguments(self) -> dict[str, Any]:
        """The tensors for `Fp4Experts`. They share the parameters' memory."""
        parts = {(matrix, field): tensor for matrix, field, _, tensor in self._parts()}
        arguments: dict[str, Any] = {"gate": None}
        for matrix in self._matrices():
            scales, global_scale = parts[matrix, "scales"], parts.get((matrix, "global_scale"))
            if global_scale is not None and self.dialect.reciprocal:
                global_scale = global_scale.reciprocal()
            scales = scales.view(self.dialect.format.scale_dtype)
            arguments[matrix] = Fp4Tensor(parts[matrix, "codes"], scales, global_scale)
            arguments[f"{matrix}_bias"] = parts.get((matrix, "bias"))
        return arguments

    def release(self) -> None:
        """Free every parameter that the loader filled. They stay, empty, as vLLM's own methods leave theirs."""
        for name, parameter in self.layer.named_parameters(recurse=False):
            if name.startswith(("w13_", "w2_")):
                parameter.data = parameter.data.new_empty(0)

    def _matrices(self) -> tuple[str, ...]:
        return ("gate", "up", "down") if self.gated else ("up", "down")

    def _parts(self) -> Iterator[tuple[str, str, str, torch.Tensor]]:
        """Each matrix's fields, with vLLM's name for the field and a view [E, ...] of it."""
        codes = "weight_packed" if hasattr(self.layer, "w2_weight_packed") else "weight"
        names = {"codes": codes, "scales": "weight_scale", "global_scale": self.dialect.global_scale, "bias": "bias"}
        for index, matrix in enumerate(self._matrices()):
            for field, name in names.items():
                parameter = getattr(self.layer, f"{'w2' if matrix == 'down' else 'w13'}_{name}", None)
                if name is None or parameter is None:
                    continue
                tensor = parameter.data
                if matrix != "down":
                    if field == "global_scale":
                        tensor = tensor[:, index]
                    elif self.gated:
                        tensor = tensor[:, index::2] if self.interleaved else tensor.chunk(2, 1)[index]
                yield matrix, field, name, tensor

    def _bits_and_mark(self, field: str, tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
        """The mark is the sign bit alone: minus zero, or for codes plus and minus zero in turn. E8M0 has no zero."""
        integer = {1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.element_size()]
        tiny = field == "scales" and self.dialect.format == MXFP4
        return tensor.view(integer), 1 if tiny else torch.iinfo(integer).min
