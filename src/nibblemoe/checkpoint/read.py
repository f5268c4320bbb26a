"""Reads the matrices of a checked layer, and brings them to canonical form: [N, K], with scales that multiply."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from nibblemoe.checkpoint.errors import blaming
from nibblemoe.checkpoint.io import Entry
from nibblemoe.checkpoint.layout import Layout, row_slices
from nibblemoe.checkpoint.schemes import BIAS, FLOATS, Fields, Fp4Scheme, Fp8Scheme, Scheme, Tensors, number_shapes
from nibblemoe.formats import Fp4Tensor
from nibblemoe.formats.fp8 import Fp8Matrix
from nibblemoe.layers.share import narrow_inner
from nibblemoe.layers.store import Projection
from nibblemoe.quantization import quantize

# Where an infinity means something: no clipping; or, if negative, no decay, no sink, an expert that is never chosen.
_BOUND = re.compile(r"(?:in|out)put_(?:min|max)$")
_LOGARITHM = re.compile(r"(?:A_log|sinks?|e_score_correction_bias|expert_bias)$")
_SCAN_BYTES = 1 << 26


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
    half: int | None = None  # 0 for gate and 1 for up, in one matrix that may have a global scale for each

    @property
    def weight(self) -> Entry:
        return self.fields[self.scheme.weight]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    def read(self, without: str = "", whole: bool = False) -> Tensors:
        """Its fields, with their values checked. With `whole`, they have all the rows and columns that are stored."""
        tensors = {
            field: self.read_field(field, whole) for field in self.fields if field not in (without, *self.scheme.unread)
        }
        if BIAS in tensors and not tensors[BIAS].isfinite().all():
            raise self.fields[BIAS].error(f"holds NaN or inf, and biases must be finite{self.whose}")
        if fault := self.scheme.fault(tensors):
            if not whole:
                self.read(without=self.scheme.weight, whole=True)  # the same fault, placed as in the file
            raise self.fields[fault[0]].error(fault[1] + self.whose)
        if isinstance(self.scheme, Fp8Scheme) and (codes := tensors.get(self.scheme.weight)) is not None:
            check_finite(self.weight, codes.view(torch.float8_e4m3fn), self.whose)
        return tensors

    def decoded(self) -> Fp4Tensor | Fp8Matrix | torch.Tensor:
        """Its own rows and columns in canonical form, as stored and all finite. They may not be contiguous."""
        if isinstance(self.scheme, Fp8Scheme):
            return self.scheme.decode(self.read(without=BIAS, whole=True)).part(self.rows, self.columns)
        weight = self.scheme.decode(self.read(without=BIAS))
        if isinstance(weight, torch.Tensor):
            check_finite(self.weight, weight, self.whose)
        return weight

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
            if self.half is not None and scale.shape == (2,) and field != self.scheme.scales:
                return scale[self.half]
            return scale.T if self.transposed and scale.ndim == 2 else scale
        index = () if whole else (_as_slice(self.rows), _as_slice(self.columns, self.scheme.widths[field]))
        return entry.read(*expert, *index[::-1]).T if self.transposed else entry.read(*expert, *index)


def read_values(source: Entry | StoredMatrix) -> torch.Tensor:
    """Any tensor that a model takes, dequantised if need be, and checked by `check_finite`."""
    if isinstance(source, StoredMatrix):
        return source.values()
    check_finite(source, values := source.read())
    return values


def scan(sources: Iterable[Entry | StoredMatrix]) -> None:
    """Raise what reading their values would, holding few at a time. FP4 codes are not read, since any is sound."""
    weights: dict[str, tuple[Entry, bool]] = {}
    for source in sources:
        if isinstance(source, Entry):
            weights[source.name] = source, False
            continue
        source.read(without=source.scheme.weight)
        if not isinstance(source.scheme, Fp4Scheme):
            weights[source.weight.name] = source.weight, isinstance(source.scheme, Fp8Scheme)
    for entry, fp8 in weights.values():
        rows = entry.shape[0] if entry.shape else 1
        step = max(1, rows * _SCAN_BYTES // max(1, entry.nbytes))
        for start in range(0, rows, step):
            values = entry.read(slice(start, start + step)) if entry.shape else entry.read()
            check_finite(entry, values.view(torch.float8_e4m3fn) if fp8 else values)


def check_finite(entry: Entry, values: torch.Tensor, whose: str = "") -> None:
    """`values` are the entry's, or some of them. No memory is taken, since a table may fill most of it."""
    if not values.is_floating_point() or not values.numel():
        return
    if values.dtype == torch.float8_e4m3fn:  # its NaNs are the largest byte, with a sign and without
        sound = values.view(torch.int8).amax().item() < 0x7F and values.view(torch.uint8).amax().item() < 0xFF
    else:
        values = values.float() if values.itemsize == 1 else values
        lowest, highest = values.amin().item(), values.amax().item()
        if _BOUND.search(entry.name):
            sound = not math.isnan(highest)
        else:
            sound = highest < math.inf and (lowest > -math.inf or _LOGARITHM.search(entry.name) is not None)
    if not sound:
        raise entry.error(f"holds NaN or inf, and weights must be finite{whose}")


def header_of(entry: Entry) -> dict[str, Any]:
    """What any entry has, to make one of another kind that stands for it."""
    return {field: getattr(entry, field) for field in Entry.__dataclass_fields__}


def _as_slice(span: range, unit: int = 1) -> slice:
    return slice(span.start // unit, span.stop // unit, span.step)


def expert_matrices(layout: Layout, expert: int) -> dict[str, StoredMatrix]:
    """Its "gate", "up" and "down", however they are stored."""
    scheme, matrices, whose = layout.scheme, {}, f" (layer {layout.index}, expert {expert})"
    for stored_role in layout.roles:
        fields = dict(layout.projections[None if layout.fused else expert, stored_role])
        scale = fields.get(scheme.input_scale)
        if scale and (
            scale.dtype not in FLOATS or scale.shape not in number_shapes(layout.stack, stored_role == "gate_up")
        ):
            del fields[scheme.input_scale]  # weight-only kernels need none, so one of no known form is not an error
        rows, columns = map(range, layout.shape(stored_role))
        for number, (role, own) in enumerate(row_slices(stored_role, layout.inner, layout.interleaved).items()):
            within, half = expert if layout.fused else None, None if role == stored_role else number
            matrices[role] = StoredMatrix(scheme, fields, rows[own], columns, within, layout.transposed, whose, half)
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
