"""Quantisation of floating-point weights to NVFP4 or MXFP4, a piece at a time."""

import itertools
import math
from collections.abc import Iterator

import torch

from nibblemoe.formats.rounding import CODE_MAX, E4M3_MAX, e4m3_scales, e8m0_scales, nearest_codes, one_if_zero
from nibblemoe.formats.spec import NVFP4, Format, format_named, join_nibbles
from nibblemoe.formats.tensor import Fp4Tensor
from nibblemoe.quantization.search import best_scales, column_importance, column_peaks

METHODS = ("nearest", "search")
WEIGHT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)

# Weights converted at a time, at about 20 bytes of scratch each: cache-sized on a CPU, launch-sized elsewhere.
_CPU_PIECE = 1 << 17
_DEVICE_PIECE = 1 << 22


def quantize(w: torch.Tensor, format: str = "nvfp4", *, method: str = "nearest") -> Fp4Tensor:
    """Quantise a matrix [N, K], or a stack [..., N, K] with one global scale for each matrix, on its own device.

    With "nearest", NVFP4 gives ModelOpt's codes and scales, except that an all-zero matrix gives zeros and not NaN,
    and MXFP4 follows compressed-tensors' rule. "search" keeps the global scale, which is 1 for MXFP4, and gives each
    block the scale with the least squared error, with more regard for the rare columns that hold an outlier; no
    block's error is larger than with "nearest". Scratch memory does not grow with the size of `w`.

    Raises:
        ValueError: K is not a whole number of blocks, or `w` holds NaN or inf.
    """
    spec = format_named(format)
    check_method(method)
    if not isinstance(w, torch.Tensor) or w.dtype not in WEIGHT_DTYPES:
        got = w.dtype if isinstance(w, torch.Tensor) else type(w).__name__
        raise TypeError(f"w must be a bfloat16, float16, float32 or float64 tensor, got {got}")
    if w.ndim < 2 or w.shape[-1] % spec.block:
        raise ValueError(
            f"w must be [..., N, K] with K a multiple of {spec.block} for {spec.name}, got {tuple(w.shape)}"
        )
    largest = largest_weights(w)
    if not w.is_meta and not largest.isfinite().all():
        matrix = tuple((~largest.isfinite()).nonzero()[0].tolist())
        where = f"matrix {matrix}" if matrix else "it"
        raise ValueError(f"w must be finite in float32, but {where} holds NaN or inf")
    return quantize_under(w, largest, spec, method)


@torch.no_grad()
def largest_weights(w: torch.Tensor) -> torch.Tensor:
    """The largest magnitude in each matrix of `w` [..., N, K], as float32 [...]."""
    largest = w.new_zeros(w.shape[:-2], dtype=torch.float32)
    for piece in _pieces(w.shape, piece_size(w)):
        matrices = piece[:-2]
        largest[matrices] = largest[matrices].maximum(w[piece].float().abs().amax((-2, -1)))
    return largest


@torch.no_grad()
def quantize_under(w: torch.Tensor, largest: torch.Tensor, spec: Format, method: str) -> Fp4Tensor:
    """`quantize` without its checks, with global scales that reach `largest` [...], so that matrices can share one."""
    blocks = w.unflatten(-1, (w.shape[-1] // spec.block, spec.block))  # [..., N, K/block, block]
    codes = w.new_empty((*blocks.shape[:-1], spec.block // 2), dtype=torch.uint8)
    scales = w.new_empty(blocks.shape[:-1], dtype=torch.uint8)
    global_scale = global_scale_for(largest, spec)
    importance = _importance(w).unflatten(-1, blocks.shape[-2:]) if method == "search" else None
    for piece in _pieces(scales.shape, piece_size(w) // spec.block):
        values = blocks[piece].float()
        matrix_scale = global_scale[piece[:-2]][..., None, None]
        block_scale = plain_scales(values.abs().amax(-1), matrix_scale, spec)
        if importance is not None:
            columns = importance[*piece[:-2], None, piece[-1]]
            block_scale = best_scales(values, columns, block_scale, matrix_scale)
        step = one_if_zero(block_scale.float() * matrix_scale)
        scales[piece] = block_scale.view(torch.uint8)
        codes[piece] = join_nibbles(nearest_codes(values / step[..., None]))
    return Fp4Tensor(codes.flatten(-2), scales.view(spec.scale_dtype), global_scale)


def global_scale_for(largest: torch.Tensor, spec: Format) -> torch.Tensor:
    if spec is not NVFP4:
        return torch.ones_like(largest)
    return one_if_zero(largest / largest.new_tensor(CODE_MAX * E4M3_MAX))


def plain_scales(block_max: torch.Tensor, global_scale: torch.Tensor, spec: Format) -> torch.Tensor:
    return e4m3_scales(block_max, global_scale) if spec is NVFP4 else e8m0_scales(block_max)


def check_method(method: str) -> None:
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}, got {method!r}")


def _importance(w: torch.Tensor) -> torch.Tensor:
    """How much the search minds an error in each column [..., K]."""
    peaks = w.new_zeros((*w.shape[:-2], w.shape[-1]), dtype=torch.float32)
    for rows in _pieces(w.shape[:-1], piece_size(w) // w.shape[-1]) if w.numel() else ():
        peaks[rows[:-1]] = peaks[rows[:-1]].maximum(column_peaks(w[rows]))
    return column_importance(peaks)


def piece_size(w: torch.Tensor) -> int:
    return _CPU_PIECE if w.is_cpu else _DEVICE_PIECE


def _pieces(shape: torch.Size, limit: int) -> Iterator[tuple[slice, ...]]:
    """Boxes of at most `limit` elements that tile `shape`. Slicing never copies, whatever the strides."""
    if 0 in shape:
        return iter(())
    steps = [max(1, limit // math.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    cuts = ([slice(at, at + step) for at in range(0, size, step)] for size, step in zip(shape, steps, strict=True))
    return itertools.product(*cuts)
