"""One rank's share of a layer, as a module that computes its own term of the layer's sum."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from nibblemoe.formats.spec import FORMATS
from nibblemoe.layers.experts import Fp4Experts, stream_experts
from nibblemoe.layers.protocol import Experts, Whole  # pickles of 0.1.0 look for `Whole` here
from nibblemoe.layers.share import UNCUT, Share, narrow_inner
from nibblemoe.layers.unpacked import UnpackedExperts, narrow_matrices
from nibblemoe.ops.autograd import wanting_gradients
from nibblemoe.ops.experts import check_call

Local = Fp4Experts | UnpackedExperts
Parts = Iterable[Mapping[str, Any]]  # the experts in order: if FP4 in stacked `Projection`s, else each as `Matrix`es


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
            return _nothing(x, topk_weights)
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


def _nothing(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Zeros that autograd traces to the inputs, so that an empty rank joins the collectives of a backward pass."""
    if not wanting_gradients((x, weights)):
        return x.new_zeros(x.shape)
    return (x + weights[:, :1].to(x.dtype)).where(x.new_zeros((), dtype=torch.bool), 0).contiguous()


def stream_layer(parts: Parts, whole: Whole, device: torch.device) -> Local:
    """Build a layer, holding only one part unpacked at a time."""
    if whole.format in FORMATS:
        return stream_experts(parts, whole.experts, device, **whole.options)
    return UnpackedExperts(parts, whole, device)


def stream_shard(parts: Parts, whole: Whole, share: Share, device: torch.device) -> ExpertsShard:
    """`parts` hold only the share. They are not asked for if it is empty."""
    experts, inner = share.ranges(whole)
    if share.tensor.rank:  # the first slice, which is never empty, alone adds the down bias
        parts = ({**each, "down": replace(each["down"], bias=None)} for each in parts)
    options = whole.options | {"total_experts": whole.routed_experts}
    part = replace(whole, experts=len(experts), inner=len(inner), options=options)
    return ExpertsShard(whole, share, stream_layer(parts, part, device) if experts and inner else None, device)


def as_shard(layer: Local) -> ExpertsShard:
    """The shard that is all of `layer`, and shares its weights."""
    return ExpertsShard(layer._whole, Share(), layer, layer.device)


def cut_shard(shard: ExpertsShard, share: Share) -> ExpertsShard:
    """A copy of `share`, which must keep every cut that `shard` has. Where nothing is cut away, `shard` itself."""
    assert all(old in (UNCUT, new) for old, new in zip(shard._share, share, strict=True))
    if share == shard._share:
        return shard

    (experts, inner), start = share.ranges(shard._whole), shard.inner_range.start

    def read(expert: int) -> Mapping[str, Any]:
        assert shard.local is not None
        index, within = expert - shard.expert_range.start, range(inner.start - start, inner.stop - start)
        if isinstance(shard.local, UnpackedExperts):
            return narrow_matrices(shard.local.expert(index), within)
        one = slice(index, index + 1)
        return narrow_inner(shard.local._up.read(one) | shard.local._down.read(one), within)

    return stream_shard(map(read, experts), shard._whole, share, shard.device)


def refuse_partial(layer: nn.Module) -> None:
    """For a model that is about to take `layer`'s output for the whole sum."""
    if isinstance(layer, ExpertsShard) and layer._share != Share():
        calls = " and ".join(f"nibblemoe.parallel.{kind}_parallel" for kind in layer._share.kinds)
        raise RuntimeError(f"this model holds only {layer.extra_repr()}: pass it to {calls} before running it")
