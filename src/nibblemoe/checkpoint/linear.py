"""The quantised linear layers outside the routed experts: attention, dense MLPs, shared experts and the head."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from nibblemoe.checkpoint.errors import CheckpointError, listed
from nibblemoe.checkpoint.io.safetensors import Entry, TensorFiles
from nibblemoe.checkpoint.layout import Fields
from nibblemoe.checkpoint.models.config import Quantization
from nibblemoe.checkpoint.schemes import FLOATS, FP8, Dialect, identify
from nibblemoe.formats import Fp4Tensor
from nibblemoe.formats.fp8 import Fp8Matrix
from nibblemoe.formats.spec import MXFP4
from nibblemoe.formats.tensor import scale_fault

_WEIGHTS = ("weight", "weight_packed")
_FP8_SCALES = ("weight_scale", "weight_scale_inv", "scale")  # each multiplies, whatever its name
_FIELDS = (*_WEIGHTS, *_FP8_SCALES, "weight_scale_2", "weight_global_scale", "input_scale", "input_global_scale")
_USUAL_BLOCK, _MXFP8_BLOCK = (128, 128), (1, 32)


@dataclass(frozen=True)
class StoredLinear:
    """One matrix whose fields are complete and agree with each other, as far as the headers show."""

    dialect: Dialect
    fields: Fields
    weight: Entry
    scales: Entry
    shape: tuple[int, int]  # [N, K], counted in weights
    block: tuple[int, int]  # the rows and columns under one scale

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes + self.scales.nbytes

    def read(self) -> Fp4Tensor | Fp8Matrix:
        return self._read_fp8() if self.dialect is FP8 else self._read_fp4()

    def input_scale(self) -> torch.Tensor | None:
        """The calibrated scale of the activations, as a factor. MXFP4 has none."""
        entry = self.fields.get(self.dialect.input_scale or "input_scale")
        return None if entry is None or self.dialect.format is MXFP4 else self._factor(entry)

    def _factor(self, entry: Entry) -> torch.Tensor:
        value = entry.read().float().reshape(())
        return 1 / value if self.dialect.divides else value

    def _read_fp4(self) -> Fp4Tensor:
        assert self.dialect.format is not None
        factor = None
        if self.dialect.global_scale:
            entry = self.fields[self.dialect.global_scale]
            factor = self._factor(entry)
            if not (factor.isfinite() and entry.read().isfinite().all()):
                raise entry.error(f"the global scale is {entry.read().item():g}, and scales must be finite as used")
        weight = Fp4Tensor(self.weight.read(), self.scales.read().view(self.dialect.format.scale_dtype), factor)
        if fault := scale_fault(weight):
            raise self.scales.error(f"{fault[1]}, and scales must be finite")
        return weight

    def _read_fp8(self) -> Fp8Matrix:
        scales = self.scales.read()
        scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
        if not scales.isfinite().all():
            raise self.scales.error("holds NaN or inf, and scales must be finite")
        return Fp8Matrix(self.weight.read(), scales.reshape(_grid(self.shape, self.block)), self.block)


def find_linears(files: TensorFiles, names: Iterable[str], settings: Quantization) -> dict[str, StoredLinear]:
    """The quantised matrices among `names`, each under the name that its unquantised weight would have."""
    modules: dict[str, Fields] = {}
    for name in names:
        module, _, field = name.rpartition(".")
        if field in _FIELDS:
            modules.setdefault(module, {})[field] = files.entry(name)
    return {
        f"{module}.weight": _checked(module, fields, settings)
        for module, fields in modules.items()
        if "weight_packed" in fields or ("weight" in fields and fields["weight"].dtype.startswith(("U8", "I8", "F8")))
    }


def _checked(module: str, fields: Fields, settings: Quantization) -> StoredLinear:
    weight = fields.get("weight_packed") or fields["weight"]
    if settings.refusal:
        raise weight.error(settings.refusal)
    dialect = identify({field: entry.dtype for field, entry in fields.items()})
    if dialect is FP8:
        scales = next((field for field in _FP8_SCALES if field in fields), _FP8_SCALES[0])
        dtypes, optional = {"weight": ("F8_E4M3",), scales: (*FLOATS, "F8_E8M0", "U8")}, "input_scale"
    else:
        scales, dtypes, optional = dialect.scales or "", dialect.dtypes, dialect.input_scale or ""

    for field, allowed in dtypes.items():
        if field not in fields:
            raise CheckpointError(f"{weight.file}: {module}.{field}: is missing from this {dialect} layer")
        if fields[field].dtype not in allowed:
            raise fields[field].error(f"dtype must be {' or '.join(allowed)} for {dialect}, got {fields[field].dtype}")
    for field, entry in fields.items():
        if field not in dtypes and field != optional:
            raise entry.error(f"unknown tensor: {dialect} weights have no such part")
        if field in (dialect.global_scale, optional) and (entry.shape not in ((), (1,)) or entry.dtype not in FLOATS):
            raise entry.error(f"must be one floating-point number, got {entry.dtype} {entry.shape}")
    if len(weight.shape) != 2 or 0 in weight.shape:
        raise weight.error(f"shape must have 2 axes, neither of them empty, got {weight.shape}")

    rows, columns = weight.shape
    if dialect.format is None:
        block = _fp8_block((rows, columns), fields[scales], settings)
        return StoredLinear(dialect, fields, weight, fields[scales], (rows, columns), block)
    shape, block = (rows, 2 * columns), (1, dialect.format.block)
    if shape[1] % block[1] or fields[scales].shape != _grid(shape, block):
        raise fields[scales].error(
            f"shape must be {_grid(shape, block)} for {weight.name} {weight.shape} in whole blocks of {block[1]}, "
            f"got {fields[scales].shape}"
        )
    return StoredLinear(dialect, fields, weight, fields[scales], shape, block)


def _grid(shape: tuple[int, int], block: tuple[int, int]) -> tuple[int, int]:
    return math.ceil(shape[0] / block[0]), math.ceil(shape[1] / block[1])


def _fp8_block(shape: tuple[int, int], scales: Entry, settings: Quantization) -> tuple[int, int]:
    """One scale for the matrix, for each row, or for each block. A ragged last block hides its size, so the size
    comes from the config and is not worked out from the shapes."""
    blocks = [*(settings.blocks or [_USUAL_BLOCK]), shape, (1, shape[1])]
    if scales.dtype not in FLOATS:
        blocks.append(_MXFP8_BLOCK)
    for block in blocks:
        rows, columns = _grid(shape, block)
        flat = [(), (1,)] if block == shape else [(rows,)] if block == (1, shape[1]) else []
        if scales.shape in [(rows, columns), (rows, 1, columns, 1), *flat]:
            return block
    grids = listed(dict.fromkeys(_grid(shape, block) for block in blocks))
    raise scales.error(f"shape must be one of {grids} for an FP8 weight {shape}, got {scales.shape}")
