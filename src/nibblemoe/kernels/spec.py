"""What a kernel must know about a layer, and the tensors that it reads the layer from.

T tokens, k experts a token, E experts, H hidden size, I inner size. A pair is one (token, expert) choice.
A product multiplies [pairs, K] by an expert's [N, K]: "up" stands for gate and up together, and "down" follows it.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import NamedTuple

import torch

from nibblemoe.formats import Format
from nibblemoe.formats.activation import Activation
from nibblemoe.formats.spec import FORMATS


@dataclass(frozen=True)
class Geometry:
    """The matrices of one product, for all experts."""

    format: Format
    experts: int
    rows: int  # N of each matrix
    columns: int  # K
    gated: bool  # two matrices an expert: gate, then up
    feeds_product: bool  # the output is the input of another product
    block_scaled: bool = False  # a GPU with FP4 tensor cores should use them
    stacked: bool = True  # the stored form has an axis of experts

    @property
    def matrices(self) -> int:
        return 2 if self.gated else 1


class Packed(NamedTuple):
    """One product's weights in a device's layout."""

    weights: torch.Tensor  # codes and block scales
    factors: torch.Tensor  # float32 [E, matrices]: what each matrix's sums are multiplied by
    bias: torch.Tensor | None  # float32 [E, rows in the layout's order]
    input_scales: torch.Tensor | None = None  # float32 [E, matrices], of which w4a4 takes the larger; 0 is dynamic


@dataclass(frozen=True)
class LayerSpec:
    """Everything about a layer but its tensors. It crosses the custom op's boundary as text."""

    format: str
    experts: int
    hidden: int
    inner: int
    gated: bool
    activation: Activation
    weight_on_input: bool = False
    precision: str = "w4a16"
    batch_invariant: bool = False
    portable: bool = False
    wide_up: bool = False  # the scales of that product span more than the fast decode holds
    wide_down: bool = False
    native: bool = False  # the weights are laid out for FP4 tensor cores
    total_experts: int | None = None  # that tokens are routed among, if this layer holds only some

    @property
    def routed_experts(self) -> int:
        return self.total_experts or self.experts

    @property
    def block_scaled(self) -> bool:
        return self.precision == "w4a4" and not self.portable

    @property
    def up(self) -> Geometry:
        return Geometry(
            FORMATS[self.format], self.experts, self.inner, self.hidden, self.gated, True, self.block_scaled
        )

    @property
    def down(self) -> Geometry:
        return Geometry(FORMATS[self.format], self.experts, self.hidden, self.inner, False, False, self.block_scaled)

    def to_text(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    @lru_cache(maxsize=1024)
    def from_text(text: str) -> LayerSpec:
        fields = json.loads(text)
        return LayerSpec(**{**fields, "activation": Activation(**fields["activation"])})


@dataclass(frozen=True)
class LinearSpec:
    """The same for a linear layer, which is a down product in which every token visits each of `groups` experts."""

    format: str
    groups: int
    rows: int
    columns: int
    grouped: bool  # its input and its weight have an axis of groups
    precision: str = "w4a16"
    portable: bool = False
    wide: bool = False
    native: bool = False

    @property
    def geometry(self) -> Geometry:
        sizes, block_scaled = (self.groups, self.rows, self.columns), self.precision == "w4a4" and not self.portable
        return Geometry(FORMATS[self.format], *sizes, False, False, block_scaled, self.grouped)

    def to_text(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    @lru_cache(maxsize=1024)
    def from_text(text: str) -> LinearSpec:
        return LinearSpec(**json.loads(text))
