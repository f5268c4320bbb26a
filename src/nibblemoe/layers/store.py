"""One GEMM's weights, held once, in the layout of the device that they are on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from nibblemoe.formats import NVFP4, Fp4Tensor
from nibblemoe.formats.input_scale import usable_scales
from nibblemoe.kernels.layouts import Layout
from nibblemoe.kernels.layouts.block_scaled import BlockScaledLayout
from nibblemoe.kernels.layouts.records import RecordLayout
from nibblemoe.kernels.layouts.strips import StripLayout
from nibblemoe.kernels.spec import Geometry, Packed
from nibblemoe.kernels.tuning.device import gpu_of


@dataclass(frozen=True)
class Projection:
    """A weight [..., N, K] in canonical form, its bias [..., N], and the global scale [...] of its input."""

    weight: Fp4Tensor
    bias: torch.Tensor | None = None
    input_scale: torch.Tensor | None = None

    def __getitem__(self, experts: int | slice) -> Projection:
        extras = (None if extra is None else extra[experts] for extra in (self.bias, self.input_scale))
        return Projection(self.weight[experts], *extras)

    def as_stack(self) -> Projection:
        """One matrix as a stack of one."""
        weight = Fp4Tensor(self.weight.codes[None], self.weight.scales[None], self.weight.global_scale[None])
        return Projection(weight, *(None if extra is None else extra[None] for extra in (self.bias, self.input_scale)))


def expert_groups(experts: int) -> Iterator[slice]:
    """Slices small enough that converting one adds little to the peak memory."""
    step = max(1, experts // 64)
    return (slice(start, min(start + step, experts)) for start in range(0, experts, step))


def layout_for(geometry: Geometry, device: torch.device) -> Layout:
    if device.type != "cuda":
        return StripLayout(geometry, device)
    block_scaled = geometry.prefers_block_scaled and gpu_of(device).block_scaled_mma
    return (BlockScaledLayout if block_scaled else RecordLayout)(geometry, device)


class WeightStore(nn.Module):
    """Its buffers are in a device layout and so stay out of the state dict; `read` gives the canonical form."""

    weights: torch.Tensor
    factors: torch.Tensor
    bias: torch.Tensor | None
    input_scales: torch.Tensor
    spec_text: str  # a `WeightSpec`, which its layer keeps up to date

    def __init__(self, geometry: Geometry, biased: Mapping[str, bool], device: torch.device):
        """`biased` names the matrices in order, and says which of them have a bias."""
        super().__init__()
        self.geometry = geometry
        self.biased = dict(biased)
        self.allocate(device)

    @property
    def packed(self) -> Packed:
        held: Any = self._buffers  # an attribute takes ten times as long to find
        return Packed(held["weights"], held["factors"], held["bias"], held["input_scales"])

    @property
    def block_scaled(self) -> bool:
        return isinstance(self.layout, BlockScaledLayout)

    def allocate(self, device: torch.device) -> None:
        """Replace the weights by unfilled memory on `device`."""
        self.layout = layout_for(self.geometry, device)
        self.filled = False
        with torch.inference_mode(False):  # or a later load_state_dict outside that mode could not write them
            packed = self.layout.allocate(any(self.biased.values()))
            packed = packed._replace(input_scales=torch.zeros_like(packed.factors))
        for name, tensor in packed._asdict().items():
            self.register_buffer(name, tensor, persistent=False)

    @torch.no_grad()
    def write(self, experts: slice, projections: Mapping[str, Projection]) -> None:
        """Store the stacks [n, N, K] of these experts. Writing the last expert marks the store as filled."""
        device = self.weights.device
        weights = [projections[name].weight.to(device) for name in self.biased]
        weight = Fp4Tensor(
            torch.stack([weight.codes for weight in weights], 1),
            torch.stack([weight.scales.view(torch.uint8) for weight in weights], 1).view(weights[0].scales.dtype),
            torch.stack([weight.global_scale for weight in weights], 1),
        )
        bias = None if self.bias is None else self.bias.new_zeros(weight.shape[:-1])
        for index, name in enumerate(self.biased):
            if bias is not None and (given := projections[name].bias) is not None:
                bias[:, index] = given
            self.input_scales[experts, index] = usable_scales(projections[name].input_scale, weight.shape[:1])
        self.layout.write(self.packed, experts, weight, bias)
        self.filled = experts.stop == self.geometry.experts

    def fill(self, projections: Mapping[str, Projection]) -> None:
        self.layout.full_range = False
        for experts in expert_groups(self.geometry.experts):
            self.write(experts, {name: projections[name][experts] for name in self.biased})

    def set_input_scale(self, scale: float) -> None:
        """In place, so that a captured graph follows."""
        if self.geometry.format == NVFP4:
            self.input_scales.fill_(scale)

    def read(self, experts: slice) -> dict[str, Projection]:
        """These experts in canonical form. The result may share memory with the store."""
        weight, bias = self.layout.read(self.packed, experts)
        return {
            name: Projection(
                Fp4Tensor(weight.codes[:, index], weight.scales[:, index], weight.global_scale[:, index]),
                bias[:, index] if biased and bias is not None else None,
                self.input_scales[experts, index] if self.geometry.format == NVFP4 else None,
            )
            for index, (name, biased) in enumerate(self.biased.items())
        }

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> WeightStore:
        """Follow `fn` to its device. Nothing is cast: weights, scales and biases are used as stored."""
        device = fn(self.weights.new_empty(1)).device
        if device == self.weights.device:
            return self
        moved = WeightStore(self.geometry, self.biased, device)
        if self.filled and device.type != "meta":
            for experts in expert_groups(self.geometry.experts):
                moved.write(experts, self.read(experts))
        self.layout, self.filled = moved.layout, moved.filled
        self._buffers.update(moved._buffers)
        return self
