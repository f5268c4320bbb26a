"""Reads the matrices of a checked layer, and brings them to canonical form: [N, K], with scales that multiply."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from nibblemoe.checkpoint.errors import CheckpointError
from nibblemoe.checkpoint.io import Entry
from nibblemoe.checkpoint.layout import Layout, row_slices
from nibblemoe.checkpoint.schemes import BIAS, FLOATS, Fields, Fp4Scheme, Fp8Scheme, Scheme, Tensors, number_shapes
from nibblemoe.formats import Fp4Tensor
from nibblemoe.formats.fp8 import Fp8Matrix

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
        if fault := self.fault(tensors):
            if not whole:
                self.read(without=self.scheme.weight, whole=True)  # the same fault, placed as in the file
            raise fault
        return tensors

    def fault(self, tensors: Tensors) -> CheckpointError | None:
        """What is wrong with these of its fields. Given stacks, it tells only whether some matrix is at fault."""
        if BIAS in tensors and not tensors[BIAS].isfinite().all():
            return self.fields[BIAS].error(f"holds NaN or inf, and biases must be finite{self.whose}")
        if fault := self.scheme.fault(tensors):
            return self.fields[fault[0]].error(fault[1] + self.whose)
        if isinstance(self.scheme, Fp4Scheme) or (weight := tensors.get(self.scheme.weight)) is None:
            return None
        fp8 = isinstance(self.scheme, Fp8Scheme)
        return _infinite(self.weight, weight.view(torch.float8_e4m3fn) if fp8 else weight, self.whose)

    def decoded(self) -> Fp4Tensor | Fp8Matrix | torch.Tensor:
        """Its own rows and columns in canonical form, as stored and all finite. They may not be contiguous."""
        if isinstance(self.scheme, Fp8Scheme):
            return self.scheme.decode(self.read(without=BIAS, whole=True)).part(self.rows, self.columns)
        return self.scheme.decode(self.read(without=BIAS))

    def values(self) -> torch.Tensor:
        """The same as floating-point numbers, whatever the scheme."""
        weight = self.decoded()
        return weight if isinstance(weight, torch.Tensor) else weight.dequantize()

    def read_field(self, field: str, whole: bool = False) -> torch.Tensor:
        expert = (self.expert,) if self.expert is not None and self.is_stacked(field) else ()
        return self.arranged(field, self.fields[field].read(*expert, *self.index(field, whole)))

    def is_stacked(self, field: str) -> bool:
        """Whether the field has an axis of experts. A scale may be one number for them all."""
        return self.expert is not None and self.fields[field].shape not in ((), (1,))

    def index(self, field: str, whole: bool = False) -> tuple[slice, ...]:
        """Its part of a field, by the stored axes that follow any of experts."""
        if whole or field not in (BIAS, *self.scheme.widths):
            return ()
        if field == BIAS:
            return (as_slice(self.rows),)
        return (as_slice(self.rows), as_slice(self.columns, self.scheme.widths[field]))[:: -1 if self.transposed else 1]

    def arranged(self, field: str, part: torch.Tensor, stack: int = 0) -> torch.Tensor:
        """That part the right way round, or its own of a pair of scales. The first `stack` axes count matrices."""
        shape = part.shape[stack:]
        if self.half is not None and shape == (2,) and field not in (BIAS, self.scheme.scales):
            return part[..., self.half]
        return part.mT if self.transposed and len(shape) == 2 else part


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


def check_finite(entry: Entry, values: torch.Tensor) -> None:
    """`values` are the entry's, or some of them. No memory is taken, since a table may fill most of it."""
    if fault := _infinite(entry, values):
        raise fault


def _infinite(entry: Entry, values: torch.Tensor, whose: str = "") -> CheckpointError | None:
    if not values.is_floating_point() or not values.numel():
        return None
    if values.dtype == torch.float8_e4m3fn:  # its NaNs are the largest byte, with a sign and without
        sound = values.view(torch.int8).amax().item() < 0x7F and values.view(torch.uint8).amax().item() < 0xFF
    else:
        values = values.float() if values.itemsize == 1 else values
        lowest, highest = values.amin().item(), values.amax().item()
        if _BOUND.search(entry.name):
            sound = not math.isnan(highest)
        else:
            sound = highest < math.inf and (lowest > -math.inf or _LOGARITHM.search(entry.name) is not None)
    return None if sound else entry.error(f"holds NaN or inf, and weights must be finite{whose}")


def header_of(entry: Entry) -> dict[str, Any]:
    """What any entry has, to make one of another kind that stands for it."""
    return {field: getattr(entry, field) for field in Entry.__dataclass_fields__}


def as_slice(span: range, unit: int = 1) -> slice:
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
