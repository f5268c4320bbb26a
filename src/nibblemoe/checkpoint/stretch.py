"""Reads a stretch of an expert's inner size, for a tensor-parallel shard, and leaves the rest in the file."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from nibblemoe.checkpoint.errors import CheckpointError
from nibblemoe.checkpoint.io.safetensors import Entry
from nibblemoe.checkpoint.layout import Fields, Layout
from nibblemoe.checkpoint.read import check_expert, read_expert
from nibblemoe.checkpoint.schemes import BIAS
from nibblemoe.layers.share import narrow_inner
from nibblemoe.layers.store import Projection


def read_stretch(layout: Layout, expert: int, inner: range, format: str, method: str) -> dict[str, Projection]:
    """What `read_expert` gives, narrowed to `inner`, which starts and ends on block edges."""
    if len(inner) == layout.inner:
        return read_expert(layout, expert, format, method)
    if layout.dialect.format is None:  # a matrix is rounded whole, because its global scale depends on all of it
        return narrow_inner(read_expert(layout, expert, format, method), inner)
    key = None if layout.fused else expert
    projections = {(key, role): _narrowed(layout, layout.projections[key, role], role, inner) for role in layout.roles}
    try:
        return read_expert(replace(layout, projections=projections, inner=len(inner)), expert, format, method)
    except CheckpointError:
        check_expert(layout, expert)  # the same fault, with its row and block counted as in the file
        raise


def _narrowed(layout: Layout, fields: Fields, role: str, inner: range) -> Fields:
    matrix_axis = int((role == "down") != layout.transposed)
    axes = {layout.dialect.weight: matrix_axis, layout.dialect.scales: matrix_axis}
    if role != "down":
        axes[BIAS] = 0
    halves = 2 if role == "gate_up" and not layout.interleaved else 1

    def window(entry: Entry, axis: int) -> Entry:
        length = entry.shape[layout.fused + axis] // halves  # what the inner size comes to in bytes, blocks or rows
        start, stop = (at * length // layout.inner for at in (inner.start, inner.stop))
        spans = tuple((half * length + start, half * length + stop) for half in range(halves))
        return _Window(**vars(entry), axis=axis, spans=spans)

    return {field: window(entry, axes[field]) if field in axes else entry for field, entry in fields.items()}


@dataclass(frozen=True)
class _Window(Entry):
    """An entry of which `read` gives only some spans, joined, along one axis of an expert's tensor.

    Columns are thousands of short runs of bytes, so they are copied out of a mapping, which ends with the call.
    """

    axis: int
    spans: tuple[tuple[int, int], ...]

    def read(self, index: int | None = None) -> torch.Tensor:
        assert self.path is not None
        assert self.torch_dtype is not None
        shape, dtype = self.shape if index is None else self.shape[1:], self.torch_dtype
        before, after = shape[: self.axis], shape[self.axis + 1 :]
        as_bytes = math.prod(before), shape[self.axis], math.prod(after) * dtype.itemsize
        try:
            stored = np.memmap(self.path, np.uint8, "r", self.offset + (index or 0) * math.prod(as_bytes), as_bytes)
        except OSError as error:
            raise self.error(f"cannot be read: {error.strerror}") from error
        except ValueError as error:
            raise self.error("the file was truncated while it was being read") from error
        data = np.concatenate([stored[:, start:stop] for start, stop in self.spans], axis=1)
        return torch.from_numpy(data.ravel()).view(dtype).view(*before, -1, *after)
