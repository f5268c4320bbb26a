"""One product's weights, held once, in the layout of the device that they are on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from nibblemoe.formats import Fp4Tensor
from nibblemoe.kernels.cpu import RowLayout
from nibblemoe.kernels.records import RecordLayout
from nibblemoe.kernels.spec import Geometry, Packed


@dataclass(frozen=True)
class Projection:
    """A weight [..., N, K] in canonical form, and its bias [..., N]."""

    weight: Fp4Tensor
    bias: torch.Tensor | None = None

    def __getitem__(self, experts: int | slice) -> Projection:
        return Projection(self.weight[experts], None if self.bias is None else self.bias[experts])


def expert_groups(experts: int) -> Iterator[slice]:
    """Slices small enough that converting one adds little to the peak memory."""
    step = max(1, experts // 64)
    return (slice(start, min(start + step, experts)) for start in range(0, experts, step))


class WeightStore(nn.Module):
    """Its buffers are in a device layout and so stay out of the state dict; `read` gives the canonical form."""

    weights: torch.Tensor
    factors: torch.Tensor
    bias: torch.Tensor | None

    def __init__(self, geometry: Geometry, biased: Mapping[str, bool], device: torch.device):
        """`biased` names the matrices in order, and says which of them have a bias."""
        super().__init__()
        self.geometry = geometry
        self.biased = dict(biased)
        self.allocate(device)

    @property
    def packed(self) -> Packed:
        return Packed(self.weights, self.factors, self.bias)

    def allocate(self, device: torch.device) -> None:
        """Replace the weights by unfilled memory on `device`."""
        self.layout = (RecordLayout if device.type == "cuda" else RowLayout)(self.geometry, device)
        self.filled = False
        with torch.inference_mode(False):  # or a later load_state_dict outside that mode could not write them
            packed = self.layout.allocate(any(self.biased.values()))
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
        self.layout.write(self.packed, experts, weight, bias)
        self.filled = experts.stop == self.geometry.experts

    def fill(self, projections: Mapping[str, Projection]) -> None:
        self.layout.wide = False
        for experts in expert_groups(self.geometry.experts):
            self.write(experts, {name: projections[name][experts] for name in self.biased})

    def read(self, experts: slice) -> dict[str, Projection]:
        """These experts in canonical form. The result may share memory with the store."""
        weight, bias = self.layout.read(self.packed, experts)
        return {
            name: Projection(
                Fp4Tensor(weight.codes[:, index], weight.scales[:, index], weight.global_scale[:, index]),
                bias[:, index] if biased and bias is not None else None,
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
        self.weights, self.factors, self.bias = moved.packed
        return self
