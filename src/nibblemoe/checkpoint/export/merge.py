"""A source's tensors as they would be with an adapter merged: W + scale B A in float32, rounded to W's own dtype."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from nibblemoe.checkpoint.adapter import Adapter
from nibblemoe.checkpoint.adapter.experts import Stacking, read_updates
from nibblemoe.checkpoint.io import Entry, TensorTable
from nibblemoe.checkpoint.io.tensors import DTYPES
from nibblemoe.checkpoint.layout import Layout
from nibblemoe.checkpoint.read import StoredMatrix, as_slice, expert_matrices, header_of
from nibblemoe.checkpoint.schemes import FLOATS, UNQUANTIZED

# Where transformers' modules, and so adapters, are named otherwise than the files.
_SPELLINGS = {
    r"^(?:(?:model|language_model)\.)+": "",
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.router\.layer\.": ".router.",
}


class _Patch(NamedTuple):
    matrix: StoredMatrix
    update: Callable[[], torch.Tensor]  # [N, K]


class MergedTable(TensorTable):
    """Every tensor of the adapter is checked at once, and a source's is merged when it is read."""

    def __init__(self, files: TensorTable, layouts: Sequence[Layout], adapter: Adapter, model_type: str):
        self.source, self.file_of, self.listing = files.source, files.file_of, files.listing
        self._files, self._adapter, self._headers = files, adapter, dict[str, dict[str, Entry]]()
        self._patches: dict[str, list[_Patch]] = {}
        self._updates = functools.lru_cache(2)(functools.partial(read_updates, adapter))
        self.merged = functools.lru_cache(1)(self._merged)  # which is read in parts
        for entry in adapter.others.values():
            raise entry.error("is not one of LoRA's two matrices, and only those can be merged")
        if adapter.settings.values.get("use_dora"):
            raise adapter.settings.error("sets use_dora, and only plain LoRA can be merged")
        self._add_dense()
        by_layer = {layout.index: layout for layout in layouts}
        for layer, pairs in adapter.experts.items():
            if layer not in by_layer:
                raise next(iter(pairs.values())).a.error(
                    f"is for the experts of layer {layer}, and the source has none"
                )
            self._add_experts(by_layer[layer], model_type)

    def header(self, file: str, wanted: str | None = None) -> dict[str, Entry]:
        if file not in self._headers:
            self._headers[file] = {
                name: _Merged(**header_of(entry), table=self) if name in self._patches else entry
                for name, entry in self._files.header(file, wanted).items()
            }
        return self._headers[file]

    def _add_dense(self) -> None:
        settings, names = self._adapter.settings, {_plain(name): name for name in self.file_of}
        for module, pair in self._adapter.dense.items():
            name = f"{module}.weight" if f"{module}.weight" in self.file_of else names.get(_plain(f"{module}.weight"))
            if name is None or len((entry := self._files.entry(name)).shape) != 2:
                raise pair.a.error(f"is for {module}, and the source has no matrix of that name")
            if name in self._patches:
                raise pair.a.error(f"is for {name}, as another of the adapter's tensors is")
            (rows, columns), target = entry.shape, self._adapter.dense_target(module)
            pair.check_shapes(settings.rank(target), rows, columns, "the source and the config's rank")
            matrix = StoredMatrix(UNQUANTIZED, {"weight": entry}, range(rows), range(columns))
            self._add(matrix, functools.partial(_product, *pair.read(), settings.scale(target)))

    def _add_experts(self, layout: Layout, model_type: str) -> None:
        family = layout.config.family
        marked = family.transposed and not model_type.startswith("llama4")
        sizes = layout.experts, layout.hidden, layout.inner
        stacking = Stacking(*sizes, family.gated, family.transposed, marked, family.interleaved)

        def update(expert: int, gemm: str, role: str) -> torch.Tensor:
            a, b, scale, _ = self._updates(layout.index, stacking)[gemm]
            return _product(a[expert], b[expert, stacking.rows(role)], scale)

        for expert in range(layout.experts):
            for role, matrix in expert_matrices(layout, expert).items():
                if (gemm := "down" if role == "down" else "up") in self._updates(layout.index, stacking):
                    self._add(matrix, functools.partial(update, expert, gemm, role))

    def _add(self, matrix: StoredMatrix, update: Callable[[], torch.Tensor]) -> None:
        if matrix.weight.dtype not in FLOATS:
            raise matrix.weight.error(
                f"is {matrix.weight.dtype}, and an adapter is merged only into 16-bit or float32 weights"
            )
        self._patches.setdefault(matrix.weight.name, []).append(_Patch(matrix, update))

    def _merged(self, name: str, expert: int | None) -> torch.Tensor:
        """A whole tensor, or one expert of a stack."""
        patches = self._patches[name]
        values = patches[0].matrix.weight.read(*() if expert is None else (expert,))
        for matrix, update in patches:
            if expert in (None, matrix.expert):
                own = values if matrix.expert is None or expert is not None else values[matrix.expert]
                (own.mT if matrix.transposed else own)[as_slice(matrix.rows)] += update()
        return values


@dataclass(frozen=True)
class _Merged(Entry):
    table: MergedTable

    def read(self, *index: int | slice) -> torch.Tensor:
        if len(self.shape) == 3 and index and isinstance(index[0], int):
            return self.table.merged(self.name, index[0])[index[1:]].clone()
        return self.table.merged(self.name, None).flatten().view(DTYPES[self.dtype]).view(self.shape)[index].clone()


def _product(a: torch.Tensor, b: torch.Tensor, scale: float) -> torch.Tensor:
    return b @ a * scale


def _plain(name: str) -> str:
    for pattern, usual in _SPELLINGS.items():
        name = re.sub(pattern, usual, name)
    return name
