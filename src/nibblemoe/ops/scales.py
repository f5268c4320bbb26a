"""The ops that lay block scales out for block-scaled tensor cores; see `formats.swizzle`. They move bytes."""

import torch

from nibblemoe.formats.spec import FORMATS
from nibblemoe.formats.swizzle import assembled_rows, padded_columns, swizzled_bytes
from nibblemoe.ops.checks import INDICES, as_bytes, check_devices, check_dtype, check_shape, check_tensors
from nibblemoe.ops.library import define_kernel
from nibblemoe.reference import scales as reference

MAX_EXPERTS = 4096
_DTYPES = [spec.scale_dtype for spec in FORMATS.values()]


def swizzle_scales(scales: torch.Tensor) -> torch.Tensor:
    """[..., R, C] to [..., S]: each matrix padded with zeros to tiles of 128 x 4, and flat."""
    check_tensors(scales=scales)
    return _swizzle_op(as_bytes("scales", scales, *_DTYPES)).view(scales.dtype)


def unswizzle_scales(swizzled: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """[..., S] back to [..., rows, columns]."""
    check_tensors(swizzled=swizzled)
    return _unswizzle_op(as_bytes("swizzled", swizzled, *_DTYPES), rows, columns).view(swizzled.dtype)


def assemble_scales(scales: torch.Tensor, offsets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Swizzle each expert's rows of [M, C] by themselves, and lay the results end to end.

    Expert e has rows offsets[e] to offsets[e + 1]. An offset is clamped to [0, M], and raised to the one before it.

    Returns:
        The scales, [rows, padded C] with the most rows that any offsets could need and zeros after the last expert;
        and the row at which each expert starts, int32 [E + 1]. An expert with no rows takes none.
    """
    check_tensors(scales=scales, offsets=offsets)
    assembled, starts = _assemble_op(as_bytes("scales", scales, *_DTYPES), offsets)
    return assembled.view(scales.dtype), starts


def _allocate_swizzled(scales: torch.Tensor) -> torch.Tensor:
    if scales.ndim < 2:
        raise ValueError(f"scales must be [..., R, C], got {tuple(scales.shape)}")
    return scales.new_empty((*scales.shape[:-2], swizzled_bytes(*scales.shape[-2:])))


def _allocate_plain(swizzled: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    if rows < 0 or columns < 0:
        raise ValueError(f"rows and columns must be at least 0, got {rows} and {columns}")
    if swizzled.ndim < 1 or swizzled.shape[-1] != swizzled_bytes(rows, columns):
        size = swizzled_bytes(rows, columns)
        raise ValueError(f"swizzled must be [..., {size}] for {rows} x {columns} scales, got {tuple(swizzled.shape)}")
    return swizzled.new_empty((*swizzled.shape[:-1], rows, columns))


def _allocate_assembled(scales: torch.Tensor, offsets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    check_shape("scales", scales, "M", "C")
    if offsets.ndim != 1 or not 2 <= offsets.shape[0] <= MAX_EXPERTS + 1:
        raise ValueError(f"offsets must be [E + 1] with E from 1 to {MAX_EXPERTS}, got {tuple(offsets.shape)}")
    check_dtype("offsets", offsets, INDICES)
    check_devices(scales=scales, offsets=offsets)
    shape = assembled_rows(scales.shape[0], offsets.shape[0] - 1), padded_columns(scales.shape[1])
    return scales.new_empty(shape), offsets.new_empty(offsets.shape, dtype=torch.int32)


_SWIZZLE = "swizzle_scales(Tensor scales) -> Tensor"
_UNSWIZZLE = "unswizzle_scales(Tensor swizzled, SymInt rows, SymInt columns) -> Tensor"
_ASSEMBLE = "assemble_scales(Tensor scales, Tensor offsets) -> (Tensor, Tensor)"
_swizzle_op = define_kernel(_SWIZZLE, _allocate_swizzled, "quant.swizzle.swizzle", reference.swizzle_scales)
_unswizzle_op = define_kernel(_UNSWIZZLE, _allocate_plain, "quant.swizzle.unswizzle", reference.unswizzle_scales)
_assemble_op = define_kernel(_ASSEMBLE, _allocate_assembled, "quant.swizzle.assemble", reference.assemble_scales)
