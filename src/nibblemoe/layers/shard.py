"""One rank's share of a layer, as a module that computes its own term of the layer's sum."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from nibblemoe.formats.spec import FORMATS
from nibblemoe.layers.experts import Fp4Experts, stream_experts
from nibblemoe.layers.protocol import Experts, Whole  # pickles of 0.1.0 look for `Whole` here
from nibblemoe.layers.share import UNCUT, Share, narrow_inner
from nibblemoe.layers.unpacked import UnpackedExperts, narrow_matrices
from nibblemoe.ops.experts import check_call

Local = Fp4Experts | UnpackedExperts
Read = Callable[[int, range], Mapping[str, Any]]  # a slice of an expert, as `Projection`s if FP4 and else as `Matrix`es


class ExpertsShard(Experts):
    """It is called like the whole layer, with the same expert ids, and the outputs of all shards sum to the layer's.

    Attributes:
        expert_range: The experts that it holds.
        inner_range: The rows of gate and up, and the columns of down, that it holds of each.
        local: Those weights, with the experts numbered from 0; None if either range is empty.
    """

    _place: torch.Tensor

    def __init__(self, whole: Whole, share: Share, local: Local | None, device: torch.device):
        super().__init__()
        self._whole, self._share, self.local = whole, share, local
        self.expert_range, self.inner_range = share.ranges(whole)
        self.register_buffer("_place", torch.empty(0, device=device), persistent=False)  # follows .to() when empty

    @property
    def device(self) -> torch.device:
        return self._place.device if self.local is None else self.local.device

    def forward(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        """[T, H], [T, k] and [T, k] to this shard's term of the output, [T, H]."""
        self._check_call(x, topk_ids, topk_weights)
        if self.local is None:
            return x.new_zeros(x.shape)
        first = self.expert_range.start  # other ranks' ids, and padding, land outside the local layer's range
        return self.local(x, topk_ids - first if first else topk_ids, topk_weights)

    def warmup(self, max_tokens: int, top_k: int | None = None, *, dtype: torch.dtype = torch.bfloat16) -> None:
        if self.local is not None:
            self.local.warmup(max_tokens, top_k, dtype=dtype)

    def extra_repr(self) -> str:
        experts, inner = self.expert_range, self.inner_range
        return (
            f"experts {experts.start}:{experts.stop} of {self.num_experts}, "
            f"inner {inner.start}:{inner.stop} of {self.inner_size}"
        )

    def _check_call(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> None:
        """A rank with no weights, or one about to send its tokens away, must refuse what the op would."""
        check_call(self.hidden_size, self.device, x, ids, weights)


def stream_layer(read: Read, whole: Whole, device: torch.device) -> Local:
    """Build a layer, holding only one expert unpacked at a time."""

    def read_whole(expert: int) -> Mapping[str, Any]:
        return read(expert, range(whole.inner))

    if whole.format in FORMATS:
        return stream_experts(read_whole, whole.experts, device, **whole.options)
    return UnpackedExperts(read_whole, whole, device)


def stream_shard(read: Read, whole: Whole, share: Share, device: torch.device) -> ExpertsShard:
    experts, inner = share.ranges(whole)

    def read_local(index: int, _: range) -> dict[str, Any]:
        matrices = dict(read(experts[index], inner))
        if share.tensor.rank:  # the first slice, which is never empty, alone adds the down bias
            matrices["down"] = replace(matrices["down"], bias=None)
        return matrices

    options = whole.options | {"total_experts": whole.routed_experts}
    part = replace(whole, experts=len(experts), inner=len(inner), options=options)
    return ExpertsShard(whole, share, stream_layer(read_local, part, device) if experts and inner else None, device)


def as_shard(layer: Local) -> ExpertsShard:
    """The shard that is all of `layer`, and shares its weights."""
    return ExpertsShard(layer._whole, Share(), layer, layer.device)


def cut_shard(shard: ExpertsShard, share: Share) -> ExpertsShard:
    """A copy of `share`, which must keep every cut that `shard` has. Where nothing is cut away, `shard` itself."""
    assert all(old in (UNCUT, new) for old, new in zip(shard._share, share, strict=True))
    if share == shard._share:
        return shard

    def read(expert: int, inner: range) -> Mapping[str, Any]:
        assert shard.local is not None
        index, start = expert - shard.expert_range.start, shard.inner_range.start
        one, within = slice(index, index + 1), range(inner.start - start, inner.stop - start)
        if isinstance(shard.local, UnpackedExperts):
            return narrow_matrices(shard.local.expert(index), within)
        stacks = shard.local._up.read(one) | shard.local._down.read(one)
        return narrow_inner({name: stack[0] for name, stack in stacks.items()}, within)

    return stream_shard(read, shard._whole, share, shard.device)


def refuse_partial(layer: nn.Module) -> None:
    """For a model that is about to take `layer`'s output for the whole sum."""
    if isinstance(layer, ExpertsShard) and layer._share != Share():
        calls = " and ".join(f"nibblemoe.parallel.{kind}_parallel" for kind in layer._share.kinds)
        raise RuntimeError(f"this model holds only {layer.extra_repr()}: pass it to {calls} before running it")
