"""The layers in plain PyTorch, where the kernel cannot be had: one expert at a time is dequantised and multiplied."""

import math
from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch.nn import functional

from nibblemoe.formats import NVFP4, rounding
from nibblemoe.formats.activation import Activation
from nibblemoe.formats.spec import MAGNITUDES
from nibblemoe.kernels.cpu.jobs import RECORD_COLUMNS
from nibblemoe.kernels.layouts.strips import STRIP_ROWS, unpack
from nibblemoe.kernels.spec import Geometry, LayerSpec, LinearSpec, Packed

_TOKENS_AT_ONCE = 4096
_WEIGHTS_AT_ONCE = 1 << 19  # dequantised to 2 MB, which stays in cache
_INVARIANT_ROWS = 16

_Dequantizer = Callable[[torch.Tensor], torch.Tensor]


def run_experts(
    layer: LayerSpec, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, up: Packed, down: Packed
) -> torch.Tensor:
    out = x.new_empty(x.shape)
    with torch.autocast("cpu", enabled=False):
        for start in range(0, len(x), _TOKENS_AT_ONCE):
            part = slice(start, start + _TOKENS_AT_ONCE)
            out[part] = _run_tokens(layer, x[part], ids[part], weights[part], up, down)
    return out


def run_linear(layer: LinearSpec, x: torch.Tensor, packed: Packed) -> torch.Tensor:
    out = x.new_empty(len(x), layer.groups, layer.rows)
    with torch.autocast("cpu", enabled=False):
        for start in range(0, len(x), _TOKENS_AT_ONCE):
            for group in range(layer.groups):
                part = slice(start, start + _TOKENS_AT_ONCE), group
                out[part] = _gemm(layer.precision, False, layer.geometry, packed, group, x[part].float(), 1)[:, 0]
    return out


def run_grouped(layer: LayerSpec, x: torch.Tensor, ids: torch.Tensor, packed: Packed) -> torch.Tensor:
    out = x.new_zeros(len(x), layer.up.matrices * layer.inner)
    with torch.autocast("cpu", enabled=False):
        for expert in ids[ids >= 0].unique().tolist():
            acc = _gemm("w4a16", layer.batch_invariant, layer.up, packed, expert, x[ids == expert].float(), 1)
            out[ids == expert] = acc.flatten(1).to(x.dtype)
    return out


def dequantize(geometry: Geometry, packed: Packed, out: torch.Tensor) -> None:
    """Into [E, matrices * N, K]."""
    matrices = packed.weights.flatten(0, 1), packed.factors.flatten(), out.view(-1, geometry.rows, geometry.columns)
    for stored, factor, target in zip(*matrices, strict=True):
        target.copy_(_exact_dequantizer(stored, factor, geometry)(stored)[: geometry.rows])


def activations(
    layer: LayerSpec, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, up: Packed, down: Packed
) -> torch.Tensor:
    found = x.new_zeros((ids.numel(), layer.inner), dtype=torch.float32)
    for start in range(0, len(x), _TOKENS_AT_ONCE):
        part = slice(start, start + _TOKENS_AT_ONCE)
        for _, chosen, inner in _up_gemms(layer, x[part], ids[part], weights[part], up):
            found[start * ids.shape[1] + chosen] = inner
    return found.unflatten(0, ids.shape)


def _run_tokens(
    layer: LayerSpec, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, up: Packed, down: Packed
) -> torch.Tensor:
    total = x.new_zeros(x.shape, dtype=torch.float32)
    for expert, chosen, inner in _up_gemms(layer, x, ids, weights, up):
        rows = _gemm(layer.precision, layer.batch_invariant, layer.down, down, expert, inner, 1)[:, 0]
        after = 1 if layer.weight_on_input else weights.flatten()[chosen, None].float()
        total.index_add_(0, chosen // ids.shape[1], rows * after)
    return total


def _up_gemms(
    layer: LayerSpec, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, up: Packed
) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    """Each routed expert, its pairs, and their activations."""
    sorted_ids, pairs = ids.flatten().sort(stable=True)
    experts, counts = sorted_ids.unique_consecutive(return_counts=True)
    for expert, chosen in zip(experts.tolist(), pairs.split(counts.tolist()), strict=True):
        if not 0 <= expert < layer.experts:
            continue
        rows = x[chosen // ids.shape[1]].float()
        before = weights.flatten()[chosen, None].float() if layer.weight_on_input else 1
        acc = _gemm(layer.precision, layer.batch_invariant, layer.up, up, expert, rows, before)
        if layer.batch_invariant:  # a vector loop and its scalar tail round differently
            inner = torch.cat([_activate(row, layer.activation) for row in acc.split(1)])
        else:
            inner = _activate(acc, layer.activation)
        yield expert, chosen, inner.bfloat16().float() if layer.precision == "w4a8" else inner


def _gemm(
    precision: str, invariant: bool, geometry: Geometry, packed: Packed, expert: int, rows: torch.Tensor,
    weight: torch.Tensor | int,
) -> torch.Tensor:  # fmt: skip
    """[pairs, K], times each pair's weight, to [pairs, matrices, N]."""
    rows = {"w4a8": _round_rows, "w4i8": _round_to_int8}.get(precision, torch.Tensor.float)(rows) * weight
    if precision == "w4a4":
        assert packed.input_scales is not None
        rows = _round_to_fp4(rows, geometry, packed.input_scales[expert].max())
    out = rows.new_empty(len(rows), geometry.matrices, geometry.rows)
    for matrix, (stored, factor) in enumerate(zip(packed.weights[expert], packed.factors[expert], strict=True)):
        dequantize = (_fp8_dequantizer if precision == "w4a8" else _exact_dequantizer)(stored, factor, geometry)
        strips = max(1, _WEIGHTS_AT_ONCE // (STRIP_ROWS * geometry.columns))
        for part, acc in zip(stored.split(strips), out[:, matrix].split(strips * STRIP_ROWS, 1), strict=True):
            acc.copy_(_multiply(rows, dequantize(part)[: acc.shape[1]], invariant))
    return out if packed.bias is None else out.add_(packed.bias[expert])


def _round_to_fp4(rows: torch.Tensor, geometry: Geometry, scale: torch.Tensor) -> torch.Tensor:
    """A scale of 0 gives each row its own. A block that holds NaN or inf becomes NaN."""
    blocks = rows.unflatten(1, (-1, geometry.format.block))
    largest = blocks.abs().amax(-1, keepdim=True)
    if geometry.format == NVFP4:
        if scale == 0:
            scale = rounding.one_if_zero(largest.amax(1, keepdim=True) / (rounding.CODE_MAX * rounding.E4M3_MAX))
        steps = rounding.e4m3_scales(largest, scale).float() * scale
    else:
        steps = rounding.e8m0_scales(largest).float()
    codes = rounding.nearest_codes(blocks / rounding.one_if_zero(steps))
    values = rows.new_tensor(MAGNITUDES)[codes.int() & 7].copysign_(blocks)
    return values.mul_(steps.where(largest.isfinite(), torch.nan)).flatten(1)


def _dequantize(stored: torch.Tensor, factors: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """Stored strips to float32 [rows, K], where `factors` holds the value of each scale byte."""
    codes, scales = unpack(stored)
    blocks = _byte_values().index_select(0, codes.int().flatten()).view(torch.float32).view(-1, geometry.format.block)
    return blocks.mul_(factors.index_select(0, scales.int().flatten())[:, None]).view(len(codes), -1)


def _exact_dequantizer(stored: torch.Tensor, factor: torch.Tensor, geometry: Geometry) -> _Dequantizer:
    factors = _scale_values(geometry.format.scale_dtype) * factor
    return lambda part: _dequantize(part, factors, geometry)


def _fp8_dequantizer(stored: torch.Tensor, factor: torch.Tensor, geometry: Geometry) -> _Dequantizer:
    """It rounds as the GPU does, so that w4a8's error can be judged without one."""
    values = _scale_values(geometry.format.scale_dtype).double()
    codes, scales = unpack(stored)
    live = (codes & 0x77).unflatten(-1, (scales.shape[-1], -1)).any(-1).bool()
    unit = 2.0 ** (math.frexp((values[scales.int()].abs() * live).max().item())[1] - 6)
    factors = (values / unit).clamp(-64, 64).float()  # only blocks of zeros are clamped
    return lambda part: _dequantize(part, factors, geometry).to(torch.float8_e4m3fn).float().mul_(unit).mul_(factor)


def _round_rows(rows: torch.Tensor) -> torch.Tensor:
    exponents = rows.abs().amax(1, keepdim=True).view(torch.int32) >> 23
    scales = ((exponents.clamp_(min=16) - 7) << 23).view(torch.float32)
    return (rows / scales).to(torch.float8_e4m3fn).float().mul_(scales)


def _round_to_int8(rows: torch.Tensor) -> torch.Tensor:
    blocks = rows.unflatten(1, (-1, RECORD_COLUMNS))
    largest = blocks.abs().amax(2, keepdim=True)
    bits = (largest * (1 / 127)).view(torch.int32).add_(0xFFFF).bitwise_and_(-1 << 16).clamp_(min=2 << 23)
    scales = bits.view(torch.float32).where(largest.isfinite(), torch.nan)
    return (blocks / scales).round_().mul_(scales).flatten(1)


def _multiply(rows: torch.Tensor, weight: torch.Tensor, invariant: bool) -> torch.Tensor:
    if not invariant:
        return rows @ weight.T
    # The BLAS orders its sums by the problem's shape, so every call gets the same shape.
    blocks = functional.pad(rows, (0, 0, 0, -len(rows) % _INVARIANT_ROWS)).split(_INVARIANT_ROWS)
    return torch.cat([block @ weight.T for block in blocks])[: len(rows)]


def _activate(acc: torch.Tensor, activation: Activation) -> torch.Tensor:
    """[pairs, matrices, I] to [pairs, I]."""
    return activation.apply(acc[:, 0] if acc.shape[1] == 2 else None, acc[:, -1])


@cache
def _byte_values() -> torch.Tensor:
    """The two float32 values of each byte of codes, as one int64."""
    values = torch.tensor([*MAGNITUDES, *(-value for value in MAGNITUDES)], dtype=torch.float32, device="cpu")
    return torch.stack([values.repeat(16), values.repeat_interleave(16)], 1).view(torch.int64).flatten()


@cache
def _scale_values(dtype: torch.dtype) -> torch.Tensor:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float()
