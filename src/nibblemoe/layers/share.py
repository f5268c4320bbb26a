"""Which part of a layer a rank holds: some of the experts, and of each a tensor-parallel slice of the inner size.

Everything here is arithmetic on plain values, and needs no process group.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from nibblemoe.formats import Fp4Tensor
from nibblemoe.formats.spec import FORMATS
from nibblemoe.layers.protocol import Whole
from nibblemoe.layers.store import Projection

ShardArgument = tuple[str, int, int] | Sequence[tuple[str, int, int]]


class Cut(NamedTuple):
    """Part `rank` of `size`."""

    rank: int
    size: int

    def of(self, total: int, unit: int = 1) -> range:
        """This part of `total`, in whole units. Parts differ by at most one unit, and the first are the larger."""
        each, over = divmod(total // unit, self.size)
        start, stop = (unit * (rank * each + min(rank, over)) for rank in (self.rank, self.rank + 1))
        return range(start, stop)


UNCUT = Cut(0, 1)


class Share(NamedTuple):
    """How the experts are cut, and how the inner size is."""

    expert: Cut = UNCUT
    tensor: Cut = UNCUT

    @staticmethod
    def parse(shard: Any) -> Share:
        """From the loaders' `shard`: (kind, rank, size), or a list of one for each kind."""
        cuts: dict[str, Cut] = {}
        several = isinstance(shard, tuple | list) and shard and isinstance(shard[0], tuple | list)
        for one in shard if several else [shard]:
            if not isinstance(one, tuple | list) or len(one) != 3:
                raise TypeError(f"shard must be (kind, rank, size), or a list of one for each kind, got {shard!r}")
            kind, *numbers = one
            if kind not in Share._fields:
                raise ValueError(f"a shard's kind must be 'expert' or 'tensor', got {kind!r}")
            if kind in cuts:
                raise ValueError(f"shard names the kind {kind!r} twice: {shard!r}")
            if any(isinstance(number, bool) or not hasattr(number, "__index__") for number in numbers):
                raise TypeError(f"a shard's rank and size must be integers, got {one!r}")
            cut = cuts[kind] = Cut(*map(operator.index, numbers))
            if not 0 <= cut.rank < cut.size:
                raise ValueError(f"a shard needs 0 <= rank < size, got rank {cut.rank} and size {cut.size}")
        return Share(**cuts)

    def ranges(self, whole: Whole) -> tuple[range, range]:
        """Its experts, and its slice of the inner size."""
        unit = FORMATS[whole.format].block if whole.format in FORMATS else math.gcd(whole.inner, 32)
        return self.expert.of(whole.experts), self.tensor.of(whole.inner, unit)

    @property
    def kinds(self) -> list[str]:
        """The ways in which the layer is cut."""
        return [kind for kind, cut in self._asdict().items() if cut != UNCUT]


def narrow_inner(projections: Mapping[str, Projection], inner: range) -> dict[str, Projection]:
    """Views of these rows of gate and up and these columns of down. Global and input scales stay as they are."""
    part = slice(inner.start, inner.stop)
    narrowed = {}
    for name, projection in projections.items():
        weight, bias = projection.weight, projection.bias
        if name == "down":
            weight = _window(weight, slice(None), part)
        else:
            weight, bias = _window(weight, part, slice(0, weight.shape[-1])), None if bias is None else bias[..., part]
        narrowed[name] = replace(projection, weight=weight, bias=bias)
    return narrowed


def _window(weight: Fp4Tensor, rows: slice, columns: slice) -> Fp4Tensor:
    block = FORMATS[weight.format].block
    codes = weight.codes[..., rows, columns.start // 2 : columns.stop // 2]
    scales = weight.scales.view(torch.uint8)[..., rows, columns.start // block : columns.stop // block]
    return Fp4Tensor(codes, scales.view(weight.scales.dtype), weight.global_scale)
