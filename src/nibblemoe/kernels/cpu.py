"""The layer on the CPU, in plain PyTorch: one routed expert at a time is decoded and multiplied in float32."""

from functools import lru_cache

import torch
from torch.nn import functional

from nibblemoe.formats import Fp4Tensor
from nibblemoe.formats.activation import Activation
from nibblemoe.formats.spec import MAGNITUDES
from nibblemoe.kernels.spec import Geometry, LayerSpec, Packed

_TOKENS_AT_ONCE = 4096
_WEIGHTS_AT_ONCE = 1 << 19  # decoded to 2 MB, which stays in cache
_INVARIANT_ROWS = 16


class RowLayout:
    """The CPU's layout, uint8 [E, matrices, N, K/2 + K/block]: each row's codes, then its scales."""

    wide = False

    def __init__(self, geometry: Geometry, device: torch.device):
        self.geometry = geometry
        self._device = device

    def allocate(self, biased: bool) -> Packed:
        geometry, device = self.geometry, self._device
        shape = geometry.experts, geometry.matrices, geometry.rows
        width = geometry.columns // 2 + geometry.columns // geometry.format.block
        return Packed(
            torch.empty(*shape, width, dtype=torch.uint8, device=device),
            torch.empty(shape[:2], dtype=torch.float32, device=device),
            torch.empty(shape, dtype=torch.float32, device=device) if biased else None,
        )

    def write(self, packed: Packed, experts: slice, weight: Fp4Tensor, bias: torch.Tensor | None) -> None:
        codes, scales = packed.weights[experts].tensor_split([self.geometry.columns // 2], -1)
        codes.copy_(weight.codes)
        scales.copy_(weight.scales.view(torch.uint8))
        packed.factors[experts] = weight.global_scale
        if packed.bias is not None and bias is not None:
            packed.bias[experts] = bias

    def read(self, packed: Packed, experts: slice) -> tuple[Fp4Tensor, torch.Tensor | None]:
        codes, scales = packed.weights[experts].tensor_split([self.geometry.columns // 2], -1)
        weight = Fp4Tensor(codes, scales.view(self.geometry.format.scale_dtype), packed.factors[experts])
        return weight, None if packed.bias is None else packed.bias[experts]


def run_experts(
    layer: LayerSpec, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, up: Packed, down: Packed
) -> torch.Tensor:
    out = x.new_empty(x.shape)
    with torch.autocast("cpu", enabled=False):
        for start in range(0, len(x), _TOKENS_AT_ONCE):
            part = slice(start, start + _TOKENS_AT_ONCE)
            out[part] = _run_tokens(layer, x[part], ids[part], weights[part], up, down)
    return out


def _run_tokens(
    layer: LayerSpec, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, up: Packed, down: Packed
) -> torch.Tensor:
    sorted_ids, pairs = ids.flatten().sort(stable=True)
    experts, counts = sorted_ids.unique_consecutive(return_counts=True)
    weights = weights.flatten().float()
    total = x.new_zeros(x.shape, dtype=torch.float32)
    for expert, chosen in zip(experts.tolist(), pairs.split(counts.tolist()), strict=True):
        if not 0 <= expert < layer.experts:
            continue
        tokens, weight = chosen // ids.shape[1], weights[chosen, None]
        rows = x[tokens].float() * weight if layer.weight_on_input else x[tokens].float()
        sums = _product(rows, up, expert, layer.up, layer.batch_invariant)
        if layer.batch_invariant:  # a vector loop and its scalar tail round differently
            inner = torch.cat([_activate(row, layer.activation) for row in sums.split(1)])
        else:
            inner = _activate(sums, layer.activation)
        rows = _product(inner, down, expert, layer.down, layer.batch_invariant)[:, 0]
        total.index_add_(0, tokens, rows if layer.weight_on_input else rows * weight)
    return total


def _product(rows: torch.Tensor, packed: Packed, expert: int, geometry: Geometry, invariant: bool) -> torch.Tensor:
    """[pairs, K] to [pairs, matrices, N]."""
    byte_values, scale_values = _tables(geometry.format.scale_dtype)
    out = rows.new_empty(len(rows), geometry.matrices, geometry.rows)
    step = max(1, _WEIGHTS_AT_ONCE // geometry.columns)
    for matrix in range(geometry.matrices):
        factors = scale_values * packed.factors[expert, matrix]
        for start in range(0, geometry.rows, step):
            stored = packed.weights[expert, matrix, start : start + step]
            codes, scales = stored.tensor_split([geometry.columns // 2], -1)
            blocks = byte_values.index_select(0, codes.int().flatten()).view(torch.float32)
            blocks = blocks.view(-1, geometry.format.block).mul_(
                factors.index_select(0, scales.int().flatten())[:, None]
            )
            out[:, matrix, start : start + step] = _multiply(rows, blocks.view(len(stored), -1), invariant)
    return out if packed.bias is None else out.add_(packed.bias[expert])


def _multiply(rows: torch.Tensor, weight: torch.Tensor, invariant: bool) -> torch.Tensor:
    if not invariant:
        return rows @ weight.T
    # The BLAS orders its sums by the problem's shape, so every call gets the same shape.
    blocks = functional.pad(rows, (0, 0, 0, -len(rows) % _INVARIANT_ROWS)).split(_INVARIANT_ROWS)
    return torch.cat([block @ weight.T for block in blocks])[: len(rows)]


def _activate(sums: torch.Tensor, activation: Activation) -> torch.Tensor:
    """[pairs, matrices, I] to [pairs, I]."""
    first, up = sums[:, 0], sums[:, -1]
    if activation.limit is not None:
        first, up = first.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    if activation.alpha is not None:
        return (first * activation.alpha).sigmoid_().mul_(first).mul_(up + 1)
    if activation.name == "silu":
        values = functional.silu(first)
    elif activation.name == "relu2":
        values = first.relu().square_()
    else:
        values = functional.gelu(first, approximate="none" if activation.name == "gelu" else "tanh")
    return values.mul_(up) if sums.shape[1] == 2 else values


@lru_cache
def _tables(scale_dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """A byte's two float32 code values as one int64, and a scale byte's value."""
    values = torch.tensor([*MAGNITUDES, *(-value for value in MAGNITUDES)], dtype=torch.float32, device="cpu")
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], 1)
    scales = torch.arange(256, dtype=torch.uint8, device="cpu").view(scale_dtype).float()
    return pairs.view(torch.int64).flatten(), scales
