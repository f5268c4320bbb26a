"""Reads one expert of a checked layer, and brings it to canonical form: [N, K] matrices and scales that multiply."""

from __future__ import annotations

import torch

from nibblemoe.checkpoint.errors import CheckpointError
from nibblemoe.checkpoint.io.safetensors import Entry
from nibblemoe.checkpoint.layout import Layout
from nibblemoe.checkpoint.schemes import BIAS, FLOATS
from nibblemoe.formats import NVFP4, Fp4Tensor
from nibblemoe.layers.experts import Projection
from nibblemoe.quantization import quantize


def read_expert(layout: Layout, expert: int, format: str, method: str = "nearest") -> dict[str, Projection]:
    """The expert's "gate", "up" and "down" on the CPU. Unquantised weights are rounded to `format` by `method`."""
    projections = {}
    for role in layout.roles:
        stored = _StoredProjection(layout, expert, role)
        parts = row_slices(layout, role)
        weights, bias = stored.weights(list(parts.values()), format, method), stored.bias()
        for (name, rows), weight in zip(parts.items(), weights, strict=True):
            projections[name] = Projection(
                weight, None if bias is None else bias[rows].contiguous(), stored.input_scale()
            )
    return projections


def check_expert(layout: Layout, expert: int) -> None:
    """Raise what `read_expert` would for the scales and biases, without reading the weights."""
    for role in layout.roles:
        stored = _StoredProjection(layout, expert, role)
        if layout.dialect.format:
            stored.scales()
        stored.bias()


def row_slices(layout: Layout, role: str) -> dict[str, slice]:
    if role != "gate_up":
        return {role: slice(None)}
    if layout.interleaved:
        return {"gate": slice(0, None, 2), "up": slice(1, None, 2)}
    return {"gate": slice(layout.inner), "up": slice(layout.inner, None)}


class _StoredProjection:
    def __init__(self, layout: Layout, expert: int, role: str):
        self.layout, self.dialect, self.expert = layout, layout.dialect, expert
        self.fields = layout.projections[None if layout.fused else expert, role]

    def weights(self, parts: list[slice], format: str, method: str) -> list[Fp4Tensor]:
        """One matrix for each slice of the rows."""
        entry = self.fields[self.dialect.weight]
        matrix = self._matrix(entry)
        if self.dialect.format is None:
            try:
                return [quantize(matrix[rows], format, method=method) for rows in parts]
            except ValueError as error:
                raise self._error(entry, f"cannot be quantised: {error}") from error
        codes, (scales, global_scale) = matrix.flatten(1), self.scales()
        dtype = self.dialect.format.scale_dtype
        return [
            Fp4Tensor(codes[rows].contiguous(), scales[rows].contiguous().view(dtype), global_scale) for rows in parts
        ]

    def scales(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The block scales as bytes [N, K/block], and the global scale as a factor."""
        spec = self.dialect.format
        assert spec is not None
        assert self.dialect.scales is not None
        entry = self.fields[self.dialect.scales]
        scales = self._matrix(entry).view(torch.uint8)
        largest = (scales & spec.nan_bits).max()  # bytes order as the magnitudes do, with NaN last
        if largest == spec.nan_bits:
            row, block = ((scales & spec.nan_bits) == spec.nan_bits).nonzero()[0].tolist()
            raise self._error(entry, f"the scale of row {row}, block {block} is NaN, and scales must be finite")
        if self.dialect.global_scale is None:
            return scales, None

        entry = self.fields[self.dialect.global_scale]
        value = self._own_number(entry)
        factor = 1 / value if self.dialect.divides else value
        if not value.isfinite():
            raise self._error(entry, f"the global scale is {value.item()}, and scales must be finite")
        if not (factor * largest.view(spec.scale_dtype).float()).isfinite():
            use = "divided" if self.dialect.divides else "multiplied"
            raise self._error(entry, f"the block scales are not finite once {use} by this scale, {value.item():g}")
        return scales, factor

    def input_scale(self) -> torch.Tensor | None:
        """As a factor. Weight-only kernels need none, so one that is absent or of no known form is not an error."""
        entry = self.fields.get(self.dialect.input_scale or "")
        shapes = [(), (1,), *([(self.layout.experts,)] if self.layout.fused else [])]
        if self.dialect.format != NVFP4 or entry is None or entry.dtype not in FLOATS or entry.shape not in shapes:
            return None
        value = self._own_number(entry)
        return 1 / value if self.dialect.divides else value

    def bias(self) -> torch.Tensor | None:
        if BIAS not in self.fields:
            return None
        bias = self._own_part(self.fields[BIAS])
        if not bias.isfinite().all():
            raise self._error(self.fields[BIAS], "holds NaN or inf, and biases must be finite")
        return bias

    def _own_number(self, entry: Entry) -> torch.Tensor:
        values = entry.read().float().flatten()
        return values[self.expert if len(values) > 1 else 0].clone()

    def _own_part(self, entry: Entry) -> torch.Tensor:
        return entry.read(self.expert if self.layout.fused else None)

    def _matrix(self, entry: Entry) -> torch.Tensor:
        part = self._own_part(entry)
        return part.T if self.layout.transposed else part

    def _error(self, entry: Entry, cause: str) -> CheckpointError:
        return entry.error(f"{cause} (layer {self.layout.index}, expert {self.expert})")
