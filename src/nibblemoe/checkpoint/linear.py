"""The tensors outside the routed experts, and the quantised matrices among them: linear layers and tables."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import torch

from nibblemoe.checkpoint.errors import CheckpointError
from nibblemoe.checkpoint.io import Entry, TensorTable
from nibblemoe.checkpoint.io.tensors import DTYPES
from nibblemoe.checkpoint.layout import check_fields, check_shapes, matrix_shape
from nibblemoe.checkpoint.mlx import from_mlx
from nibblemoe.checkpoint.models.config import ModelConfig
from nibblemoe.checkpoint.read import StoredMatrix, header_of
from nibblemoe.checkpoint.schemes import (
    FLOATS,
    FP8,
    MLX,
    SCHEMES,
    UNQUANTIZED,
    Fields,
    Fp8Scheme,
    Quantization,
    identify,
)

_PIECE = re.compile(r"(?P<table>.+)\.shard_(?P<number>0|[1-9]\d{0,8})\.weight")
_FP8_SCALES = {scheme.scales for scheme in SCHEMES if isinstance(scheme, Fp8Scheme)}


@dataclass(frozen=True)
class _Table(Entry):
    """A matrix that is stored in pieces, each with some of its rows. It is read in runs of whole rows."""

    pieces: tuple[Entry, ...]

    def read(self, *index: int | slice) -> torch.Tensor:
        rows = range(self.shape[0])[index[0] if index else slice(None)]
        assert isinstance(rows, range)
        values, first = torch.empty(len(rows), *self.shape[1:], dtype=DTYPES[self.dtype], device="cpu"), 0
        for piece in self.pieces:
            start, stop = max(rows.start, first), min(rows.stop, first + piece.shape[0])
            if start < stop:
                values[start - rows.start : stop - rows.start] = piece.read(slice(start - first, stop - first))
            first += piece.shape[0]
        return values[:, *index[1:]]


def dense_tensors(files: TensorTable, names: Iterable[str], config: ModelConfig) -> dict[str, Entry | StoredMatrix]:
    """What `names` hold, each under the name that it would have in a plain 16-bit checkpoint."""
    entries = _with_tables({name: files.entry(name) for name in names})
    if config.quantization.method == MLX:
        entries = from_mlx(entries, config)
    matrices = _quantized(entries, config.quantization)
    fields = {entry.name for matrix in matrices.values() for entry in matrix.fields.values()}
    return {**{name: entry for name, entry in entries.items() if name not in fields}, **matrices}


def find_linears(files: TensorTable, names: Iterable[str], settings: Quantization) -> dict[str, StoredMatrix]:
    """The quantised matrices among `names`, each under the name that its unquantised weight would have.

    Tables in pieces are left out.
    """
    matrices = _quantized(_with_tables({name: files.entry(name) for name in names}), settings)
    return {name: matrix for name, matrix in matrices.items() if not isinstance(matrix.weight, _Table)}


def _with_tables(entries: dict[str, Entry]) -> dict[str, Entry]:
    """FP8 pieces that have their scale in common become one matrix."""
    tables: dict[str, dict[int, Entry]] = {}
    for name, entry in list(entries.items()):
        if (match := _PIECE.fullmatch(name)) and any(f"{match['table']}.{each}" in entries for each in _FP8_SCALES):
            tables.setdefault(match["table"], {})[int(match["number"])] = entry
            del entries[name]
    for table, numbered in tables.items():
        pieces = tuple(entry for _, entry in sorted(numbered.items()))
        first = pieces[0]
        if missing := set(range(len(pieces))) - numbered.keys():
            raise CheckpointError(f"{first.file}: {table}.shard_{min(missing)}.weight: is missing")
        if whole := entries.get(f"{table}.weight"):
            raise whole.error(f"the files hold this table in pieces too, such as {first.name}")
        for piece in pieces:
            if piece.dtype not in FP8.weight_dtypes or len(piece.shape) != 2 or piece.shape[1:] != first.shape[1:]:
                raise piece.error(f"must be an F8_E4M3 matrix as wide as the first, got {piece.dtype} {piece.shape}")
        shape, size = (sum(each.shape[0] for each in pieces), first.shape[1]), sum(each.nbytes for each in pieces)
        whole = replace(first, name=f"{table}.weight", shape=shape, nbytes=size, local=all(p.local for p in pieces))
        entries[whole.name] = _Table(**header_of(whole), pieces=pieces)
    return entries


def _quantized(entries: Mapping[str, Entry], settings: Quantization) -> dict[str, StoredMatrix]:
    schemes = [scheme for scheme in SCHEMES if scheme is not UNQUANTIZED and not scheme.blocked]
    known = {field for scheme in schemes for field in (*scheme.dtypes, *scheme.optional)}
    modules: dict[str, Fields] = {}
    for name, entry in entries.items():
        module, _, field = name.rpartition(".")
        if field in known:
            modules.setdefault(module, {})[field] = entry

    def is_quantized(fields: Fields) -> bool:
        """By the name of its weights, or under the usual name, by their dtype."""
        weights = ((scheme, fields[scheme.weight]) for scheme in schemes if scheme.weight in fields)
        return any(scheme.weight != "weight" or scheme.matches({"weight": entry.dtype}) for scheme, entry in weights)

    return {
        f"{module}.weight": _checked(module, fields, settings)
        for module, fields in modules.items()
        if is_quantized(fields)
    }


def _checked(module: str, fields: Fields, settings: Quantization) -> StoredMatrix:
    scheme = identify([fields], settings)
    weight = fields.get(scheme.weight) or next(iter(fields.values()))
    if settings.refusal:
        raise weight.error(settings.refusal)
    if missing := [field for field in scheme.dtypes if field not in fields]:
        raise CheckpointError(f"{weight.file}: {module}.{missing[0]}: is missing from this {scheme} layer")
    check_fields(scheme, [fields], str(scheme), "tensor")
    if (scale := fields.get(scheme.input_scale)) and (scale.shape not in ((), (1,)) or scale.dtype not in FLOATS):
        raise scale.error(f"must be one floating-point number, got {scale.dtype} {scale.shape}")
    rows, columns = matrix_shape(scheme, weight)
    check_shapes(scheme, fields, (rows, columns), f"{weight.name} {weight.shape}")
    return StoredMatrix(scheme, fields, range(rows), range(columns))
