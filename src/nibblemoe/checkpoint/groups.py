"""Reads a layer's experts a group at a time, as stacks on the device that will pack them.

No PyTorch call is made for a single tensor, and values are checked a stack at a time. Once a stack is found at fault,
its experts are read again one by one, to name the culprit.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch

from nibblemoe.checkpoint.errors import blaming
from nibblemoe.checkpoint.io.bulk import Job, Run, host_buffer, read_ahead, read_runs
from nibblemoe.checkpoint.io.tensors import DTYPES
from nibblemoe.checkpoint.layout import Layout, form_of
from nibblemoe.checkpoint.read import StoredMatrix, as_slice, expert_matrices
from nibblemoe.checkpoint.schemes import BIAS, Fp4Scheme, Fp8Scheme, Tensors
from nibblemoe.formats.fp8 import Fp8Matrix
from nibblemoe.layers.share import narrow_inner
from nibblemoe.layers.store import Projection
from nibblemoe.layers.unpacked import Matrix, narrow_matrices
from nibblemoe.quantization import quantize

_ALIGNMENT = 64


class _Stack(NamedTuple):
    """One field of every expert of a group, in the group's buffer."""

    place: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def within(self, buffer: torch.Tensor) -> torch.Tensor:
        size = math.prod(self.shape) * self.dtype.itemsize
        return buffer[self.place : self.place + size].view(self.dtype).view(self.shape)


class Group:
    """Experts whose tensors have the same dtypes and shapes. Of FP4 weights it holds only the slice `inner`."""

    def __init__(self, layout: Layout, experts: range, inner: range, device: torch.device):
        self._layout, self._experts, self._inner, self._device = layout, experts, inner, device
        self._first = self._matrices(experts[0])
        self._whole = isinstance(layout.scheme, Fp8Scheme)  # since a block of scales may lie across gate and up
        self._runs, self.size = list[Run](), 0
        self._stacks: dict[tuple[str, str, range | None], _Stack] = {}
        self._fields = {
            role: {field: self._plan(role, field) for field in matrix.fields if field not in layout.scheme.unread}
            for role, matrix in self._first.items()
        }
        self._buffer = host_buffer(self.size, device)

    def read(self) -> Self:
        """In any thread."""
        read_runs(self._runs, self._buffer)
        return self

    def packed(self, format: str, method: str) -> list[dict[str, Projection]]:
        """Its stacks [n, N, K]. Weights that are not FP4 are rounded to `format` by `method`."""
        scheme, stacks = self._layout.scheme, dict[str, Projection]()
        for role, fields in self._checked().items():
            if isinstance(scheme, Fp4Scheme):
                scale = scheme.input_factor(fields)
                scale = None if scale is None else scale.view(-1)
                stacks[role] = Projection(scheme.decode(fields), fields.get(BIAS), scale)
                continue
            values = fields[scheme.weight]
            if self._whole:
                values = torch.stack([self._fp8(role, fields, index).dequantize() for index in range(len(values))])
            try:  # rounded whole, because a global scale depends on all of its matrix
                weight = quantize(values, format, method=method)
            except ValueError:
                for expert, own in zip(self._experts, values, strict=True):
                    matrix = self._matrices(expert)[role]
                    with blaming(f"{matrix.weight}: cannot be quantised{matrix.whose}", ValueError):
                        quantize(own, format)
                raise
            stacks |= narrow_inner({role: Projection(weight, fields.get(BIAS))}, self._inner)
        return [stacks]

    def unpacked(self, widest: torch.dtype | None) -> Iterator[dict[str, Matrix]]:
        """Each expert as stored, except that float32 weights are cast to `widest`."""
        scheme, stacks = self._layout.scheme, self._checked()
        for index in range(len(self._experts)):
            matrices = {}
            for role, fields in stacks.items():
                own = {field: stack[index] for field, stack in fields.items()}
                weight = self._fp8(role, fields, index) if self._whole else own[scheme.weight]
                if isinstance(weight, torch.Tensor) and weight.dtype == torch.float32:
                    weight = weight.to(widest or weight.dtype)
                matrices[role] = Matrix(weight, own.get(BIAS), scheme.input_factor(own))
            yield narrow_matrices(matrices, self._inner)

    def _matrices(self, expert: int) -> dict[str, StoredMatrix]:
        matrices, inner = expert_matrices(self._layout, expert), self._inner
        if not isinstance(self._layout.scheme, Fp4Scheme):
            return matrices
        return {
            role: replace(each, columns=inner) if role == "down" else replace(each, rows=each.rows[as_slice(inner)])
            for role, each in matrices.items()
        }

    def _plan(self, role: str, field: str) -> tuple[_Stack, tuple[slice, ...]]:
        """The stack that holds a field, and the field's index within each of its matrices.

        Only the first axis is cut in reading, and rows that alternate are read once for gate and up.
        """
        matrix, layout = self._first[role], self._layout
        first, fused = matrix.fields[field], matrix.is_stacked(field)
        shape, index, rows = first.shape[fused:], matrix.index(field, self._whole and field != BIAS), None
        if index:
            own = range(shape[0])[index[0]]
            start = own.start - own.start % own.step
            rows = range(start, start + len(own) * own.step)
            index = slice(own.start - start, None, own.step), *index[1:]
        stored_role = role if matrix.half is None else "gate_up"
        if (key := (stored_role, field, rows)) not in self._stacks:
            dtype = DTYPES[first.dtype]
            size = stride = math.prod(shape) * dtype.itemsize
            start = 0
            if rows is not None:
                row_bytes = stride // shape[0]
                start, size, shape = row_bytes * rows.start, row_bytes * len(rows), (len(rows), *shape[1:])
            self._stacks[key] = _Stack(self.size, dtype, (len(self._experts), *shape))
            for expert, place in zip(self._experts, itertools.count(self.size, size)):
                entry = first if layout.fused else layout.projections[expert, stored_role][field]
                self._runs.append(Run(entry, start + fused * expert * stride, size, place))
            self.size += -(-len(self._experts) * size // _ALIGNMENT) * _ALIGNMENT
        return self._stacks[key], index

    def _checked(self) -> dict[str, Tensors]:
        """Weights and their scales are on the device. Biases and single numbers are on the host, and copies."""
        scheme, on_device, stacks = self._layout.scheme, self._buffer.to(self._device), dict[str, Tensors]()
        for role, planned in self._fields.items():
            matrix, fields = self._first[role], stacks.setdefault(role, {})
            for field, (stack, index) in planned.items():
                large = field in (scheme.weight, scheme.scales)
                tensor = matrix.arranged(field, stack.within(on_device if large else self._buffer)[:, *index], 1)
                fields[field] = tensor if large else (tensor if field == BIAS else tensor.flatten()).clone()
        for role, fields in stacks.items():
            if fault := self._first[role].fault(fields):
                for expert in self._experts:
                    for matrix in self._matrices(expert).values():
                        matrix.read()
                raise fault
        return stacks

    def _fp8(self, role: str, fields: Tensors, index: int) -> Fp8Matrix:
        matrix, own = self._first[role], {field: stack[index] for field, stack in fields.items()}
        return matrix.scheme.decode(own).part(matrix.rows, matrix.columns)


def read_groups(
    layout: Layout,
    device: torch.device,
    size: int,
    take: Callable[[Group], Iterable[Any]],
    experts: range,
    inner: range,
) -> Generator[Any, None, None]:
    """What `take` makes of each group, which has about `size` bytes, or one expert."""
    device = device if device.type == "cuda" else torch.device("cpu")
    groups = (Group(layout, part, inner, device) for part in _parts(layout, experts, size))
    with closing(read_ahead((Job(group.size, group.read) for group in groups), size)) as ready:
        yield from itertools.chain.from_iterable(map(take, ready))


def _parts(layout: Layout, experts: range, size: int) -> Iterator[range]:
    def form(expert: int) -> object:
        return layout.fused or [form_of(layout.projections[expert, role]) for role in layout.roles]

    first = (layout.projections[None if layout.fused else 0, role] for role in layout.roles)
    each = sum(entry.nbytes for fields in first for entry in fields.values()) // math.prod(layout.stack)
    step = max(1, size // each)
    for _, same in itertools.groupby(experts, form):
        alike = list(same)
        yield from (range(start, min(start + step, alike[-1] + 1)) for start in alike[::step])
