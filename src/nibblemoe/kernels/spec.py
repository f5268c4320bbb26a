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

    @property
    def matrices(self) -> int:
        return 2 if self.gated else 1


class Packed(NamedTuple):
    """One product's weights in a device's layout."""

    weights: torch.Tensor  # codes and block scales
    factors: torch.Tensor  # float32 [E, matrices]: what each matrix's sums are multiplied by
    bias: torch.Tensor | None  # float32 [E, rows in the layout's order]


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

    @property
    def up(self) -> Geometry:
        return Geometry(FORMATS[self.format], self.experts, self.inner, self.hidden, self.gated, True)

    @property
    def down(self) -> Geometry:
        return Geometry(FORMATS[self.format], self.experts, self.hidden, self.inner, False, False)

    def to_text(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    @lru_cache(maxsize=1024)
    def from_text(text: str) -> LayerSpec:
        fields = json.loads(text)
        return LayerSpec(**{**fields, "activation": Activation(**fields["activation"])})
