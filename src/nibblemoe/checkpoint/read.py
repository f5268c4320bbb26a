"""Reads the matrices of a checked layer, and brings them to canonical form: [N, K], with scales that multiply."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from nibblemoe.checkpoint.errors import blaming
from nibblemoe.checkpoint.io import Entry
from nibblemoe.checkpoint.layout import Layout, row_slices
from nibblemoe.checkpoint.schemes import BIAS, FLOATS, Fields, Fp4Scheme, Fp8Scheme, Scheme, Tensors
from nibblemoe.formats import Fp4Tensor
from nibblemoe.formats.fp8 import Fp8Matrix
from nibblemoe.layers.share import narrow_inner
from nibblemoe.layers.store import Projection
from nibblemoe.quantization import quantize


@dataclass(frozen=True)
class StoredMatrix:
    """One matrix whose fields are complete and agree with each other, as far as the headers show."""

    scheme: Scheme
    fields: Fields
    rows: range  # not all of those stored, for gate or up in one matrix, or for a tensor-parallel slice
    columns: range  # counted in weights, and in whole blocks
    expert: int | None = None  # its place in tensors that hold all the experts
    transposed: bool = False
    whose: str = ""  # for messages

    @property
    def weight(self) -> Entry:
        return self.fields[self.scheme.weight]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    def read(self, without: str = "", whole: bool = False) -> Tensors:
        """Its fields, with their values checked. With `whole`, they have all the rows and columns that are stored."""
        tensors = {field: self.read_field(field, whole) for field in self.fields if field != without}
        if BIAS in tensors and not tensors[BIAS].isfinite().all():
            raise self.fields[BIAS].error(f"holds NaN or inf, and biases must be finite{self.whose}")
        if fault := self.scheme.fault(tensors):
            if not whole:
                self.read(without=self.scheme.weight, whole=True)  # the same fault, placed as in the file
            raise self.fields[fault[0]].error(fault[1] + self.whose)
        return tensors

    def decoded(self) -> Fp4Tensor | Fp8Matrix | torch.Tensor:
        """Its own rows and columns in canonical form, as stored: no value is rounded. They may not be contiguous."""
        if not isinstance(self.scheme, Fp8Scheme):
            return self.scheme.decode(self.read(without=BIAS))
        return _fp8_part(self.scheme.decode(self.read(without=BIAS, whole=True)), self.rows, self.columns)

    def values(self) -> torch.Tensor:
        """The same as floating-point numbers, whatever the scheme."""
        weight = self.decoded()
        return weight if isinstance(weight, torch.Tensor) else weight.dequantize()

    def read_field(self, field: str, whole: bool = False) -> torch.Tensor:
        entry, expert = self.fields[field], () if self.expert is None else (self.expert,)
        if field == BIAS:
            return entry.read(*expert, slice(None) if whole else _as_slice(self.rows))
        if field not in self.scheme.widths:  # a scale, which may be one number for all the experts
            scale = entry.read() if entry.shape in ((), (1,)) else entry.read(*expert)
            return scale.T if self.transposed and scale.ndim == 2 else scale
        index = () if whole else (_as_slice(self.rows), _as_slice(self.columns, self.scheme.widths[field]))
        return entry.read(*expert, *index[::-1]).T if self.transposed else entry.read(*expert, *index)


def _as_slice(span: range, unit: int = 1) -> slice:
    return slice(span.start // unit, span.stop // unit, span.step)


def _fp8_part(whole: Fp8Matrix, rows: range, columns: range) -> Fp8Matrix:
    """Where the part does not begin with a block, or skips rows, the scales are repeated over smaller blocks."""
    scales, block = whole.scales, list(whole.block)
    for axis, span in enumerate((rows, columns)):
        size = block[axis]
        if span[0] // size != span[-1] // size:
            block[axis] = math.gcd(size, span.start) if span.step == 1 else 1
        elif len(span) < whole.codes.shape[axis]:
            block[axis] = len(span)
        scales = scales.index_select(axis, torch.tensor(span[:: block[axis]], device=scales.device) // size)
    return Fp8Matrix(whole.codes[_as_slice(rows), _as_slice(columns)], scales, (block[0], block[1]))


def expert_matrices(layout: Layout, expert: int) -> dict[str, StoredMatrix]:
    """Its "gate", "up" and "down", however they are stored."""
    scheme, matrices, whose = layout.scheme, {}, f" (layer {layout.index}, expert {expert})"
    for stored_role in layout.roles:
        fields = dict(layout.projections[None if layout.fused else expert, stored_role])
        scale = fields.get(scheme.input_scale)
        if scale and (scale.dtype not in FLOATS or scale.shape not in ((), (1,), layout.stack)):
            del fields[scheme.input_scale]  # weight-only kernels need none, so one of no known form is not an error
        rows, columns = map(range, layout.shape(stored_role))
        for role, own in row_slices(stored_role, layout.inner, layout.interleaved).items():
            within = expert if layout.fused else None
            matrices[role] = StoredMatrix(scheme, fields, rows[own], columns, within, layout.transposed, whose)
    return matrices


def read_expert(
    layout: Layout, expert: int, inner: range | None = None, *, format: str, method: str
) -> dict[str, Projection]:
    """The expert's matrices on the CPU. Weights that are not FP4 are rounded to `format` by `method`.

    `inner` is a tensor-parallel slice of the inner size, in whole blocks. Of FP4 weights, only it is read.
    """
    scheme, inner, projections = layout.scheme, inner or range(layout.inner), dict[str, Projection]()
    for role, matrix in expert_matrices(layout, expert).items():
        if isinstance(scheme, Fp4Scheme):
            rows, columns = (matrix.rows, inner) if role == "down" else (matrix.rows[_as_slice(inner)], matrix.columns)
            tensors = replace(matrix, rows=rows, columns=columns).read()
            projections[role] = Projection(scheme.decode(tensors), tensors.get(BIAS), scheme.input_factor(tensors))
        else:  # rounded whole, because its global scale depends on all of it
            with blaming(f"{matrix.weight}: cannot be quantised{matrix.whose}", ValueError):
                weight = quantize(matrix.values(), format, method=method)
            projections |= narrow_inner({role: Projection(weight, matrix.read(without=scheme.weight).get(BIAS))}, inner)
    return projections
