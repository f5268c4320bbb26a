"""What a kernel must know about a layer, and the tensors that it reads the layer from.

T tokens, k experts a token, E experts, H hidden size, I inner size. A pair is one (token, expert) choice.
A GEMM multiplies [pairs, K] by an expert's [N, K]: "up" stands for gate and up together, and "down" follows it.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from typing import NamedTuple, Self

import torch

from nibblemoe.formats import Format
from nibblemoe.formats.activation import Activation
from nibblemoe.formats.spec import FORMATS


@dataclass(frozen=True)
class Geometry:
    """The matrices of one GEMM, for all experts."""

    format: Format
    experts: int
    rows: int  # N of each matrix
    columns: int  # K
    gated: bool  # two matrices an expert: gate, then up
    feeds_gemm: bool  # the output is the input of another GEMM
    prefers_block_scaled: bool = False  # a GPU with FP4 tensor cores should use them
    stacked: bool = True  # the stored form has an axis of experts

    @property
    def matrices(self) -> int:
        return 2 if self.gated else 1


class Packed(NamedTuple):
    """One GEMM's weights in a device's layout."""

    weights: torch.Tensor  # codes and block scales
    factors: torch.Tensor  # float32 [E, matrices]: what each matrix's accumulators are multiplied by
    bias: torch.Tensor | None  # float32 [E, rows in the layout's order]
    input_scales: torch.Tensor | None = None  # float32 [E, matrices], of which w4a4 takes the larger; 0 is dynamic


class Unpacked(NamedTuple):
    """One GEMM's weights in FP8 or wider, which are multiplied as they lie. Gate rows come before up rows."""

    weights: torch.Tensor  # [E, N, K]; FP8 as its bytes
    scales: torch.Tensor | None = None  # for FP8, float32 [E, N, ceil(K / block)]
    bias: torch.Tensor | None = None  # float32 [E, N]


class LowRank(NamedTuple):
    """Expert e's matrix [N, K] gains `scale * b[e] @ a[e]`."""

    a: torch.Tensor  # [E, r, K]
    b: torch.Tensor  # [E, N, r]
    scale: float
    interleaved: bool = False  # b's rows alternate between gate and up, where the layer has the gate's first


MAX_TOP_K = 64

# Exported graphs hold these keys.
_KEYS = {"full_range": "wide", "full_range_up": "wide_up", "full_range_down": "wide_down", "block_scaled": "native"}
_FIELDS = {key: field for field, key in _KEYS.items()}


@dataclass(frozen=True)
class _Spec:
    """It crosses a custom op's boundary as text."""

    def to_text(self) -> str:
        return json.dumps({_KEYS.get(field, field): value for field, value in asdict(self).items()})

    @classmethod
    @lru_cache(maxsize=1024)
    def from_text(cls, text: str) -> Self:
        fields = json.loads(text)
        if "activation" in fields:
            fields["activation"] = Activation(**fields["activation"])
        return cls(**{_FIELDS.get(key, key): value for key, value in fields.items()})


@dataclass(frozen=True)
class LayerSpec(_Spec):
    """Everything about a layer but its tensors."""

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
    full_range_up: bool = False  # the scales of that GEMM span more than E5M3 holds
    full_range_down: bool = False
    block_scaled: bool = False  # the weights are laid out for FP4 tensor cores
    total_experts: int | None = None  # that tokens are routed among, if this layer holds only some

    def __hash__(self) -> int:
        """Each call takes it, so it leaves out what is slow to hash."""
        return hash((self.experts, self.hidden, self.inner, self.precision))

    @property
    def routed_experts(self) -> int:
        return self.total_experts or self.experts

    @property
    def prefers_block_scaled(self) -> bool:
        return self.precision == "w4a4" and not self.portable

    @property
    def up(self) -> Geometry:
        sizes = self.experts, self.inner, self.hidden
        return Geometry(FORMATS[self.format], *sizes, self.gated, True, self.prefers_block_scaled)

    @property
    def down(self) -> Geometry:
        sizes = self.experts, self.hidden, self.inner
        return Geometry(FORMATS[self.format], *sizes, False, False, self.prefers_block_scaled)

    @property
    def weights(self) -> tuple[WeightSpec, WeightSpec]:
        """Of the up GEMM and of the down GEMM."""
        options = self.block_scaled, self.batch_invariant, self.portable
        return WeightSpec.of(self.up, self.full_range_up, *options), WeightSpec.of(
            self.down, self.full_range_down, *options
        )


@dataclass(frozen=True)
class UnpackedSpec(_Spec):
    """The same for a layer of `Unpacked` weights, but for the sizes."""

    activation: Activation
    weight_on_input: bool = False
    batch_invariant: bool = False
    up_block: int = 0  # the columns under one scale
    down_block: int = 0


@dataclass(frozen=True)
class LinearSpec(_Spec):
    """The same for a linear layer, which is a down GEMM in which every token visits each of `groups` experts."""

    format: str
    groups: int
    rows: int
    columns: int
    grouped: bool  # its input and its weight have an axis of groups
    precision: str = "w4a16"
    portable: bool = False
    full_range: bool = False
    block_scaled: bool = False

    @property
    def geometry(self) -> Geometry:
        sizes, prefers = (self.groups, self.rows, self.columns), self.precision == "w4a4" and not self.portable
        return Geometry(FORMATS[self.format], *sizes, False, False, prefers, self.grouped)

    @property
    def weights(self) -> tuple[WeightSpec]:
        return (WeightSpec.of(self.geometry, self.full_range, self.block_scaled, False, self.portable),)


@dataclass(frozen=True)
class WeightSpec(_Spec):
    """The same for one GEMM's weights, of any number of experts."""

    format: str
    rows: int
    columns: int
    gated: bool
    feeds_gemm: bool
    full_range: bool
    block_scaled: bool
    batch_invariant: bool
    portable: bool

    @staticmethod
    def of(geometry: Geometry, *options: bool) -> WeightSpec:
        sizes = geometry.rows, geometry.columns, geometry.gated, geometry.feeds_gemm
        return WeightSpec(geometry.format.name, *sizes, *options)

    @property
    def matrices(self) -> int:
        return 2 if self.gated else 1

    @property
    def block(self) -> int:
        return FORMATS[self.format].block

    @lru_cache(maxsize=1024)  # noqa: B019  # a spec is a few numbers
    def as_layer(self, experts: int) -> LayerSpec:
        """A w4a16 layer whose up GEMM has these sizes."""
        layer = LayerSpec(self.format, experts, self.columns, self.rows, self.gated, Activation("silu", None, None))
        return replace(
            layer, batch_invariant=self.batch_invariant, portable=self.portable, full_range_up=self.full_range
        )
