"""One rank's share of a layer, as a module that computes its own term of the layer's sum."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from nibblemoe.formats.spec import FORMATS
from nibblemoe.kernels.spec import MAX_TOP_K
from nibblemoe.layers.experts import Fp4Experts, stream_experts
from nibblemoe.layers.share import UNCUT, Share, narrow_inner
from nibblemoe.layers.store import Projection
from nibblemoe.ops.checks import FLOATS, INDICES, check_activations, check_dtype, check_shape, check_tensors


@dataclass(frozen=True)
class Whole:
    """The layer that a shard is part of, without its tensors."""

    format: str
    experts: int
    hidden: int
    inner: int
    gated: bool
    options: dict[str, Any]  # keywords of Fp4Experts

    @property
    def routed_experts(self) -> int:
        """How many experts tokens are routed among, which is more if this layer was itself built as a share."""
        return self.options.get("total_experts") or self.experts

    def ranges(self, share: Share) -> tuple[range, range]:
        """A share's experts, and its slice of the inner size."""
        return share.expert.of(self.experts), share.tensor.of(self.inner, FORMATS[self.format].block)


class PartOfLayer(nn.Module):
    """A module that stands where an `Fp4Experts` would. Its sizes and options are those of the whole layer."""

    _whole: Whole

    @property
    def num_experts(self) -> int:
        return self._whole.experts

    @property
    def hidden_size(self) -> int:
        return self._whole.hidden

    @property
    def inner_size(self) -> int:
        return self._whole.inner

    @property
    def format(self) -> str:
        return self._whole.format

    @property
    def activation(self) -> str:
        return self._whole.options["activation"]

    @property
    def limit(self) -> float | None:
        return self._whole.options["limit"]

    @property
    def weight_on_input(self) -> bool:
        return self._whole.options["weight_on_input"]

    @property
    def precision(self) -> str:
        return self._whole.options["precision"]

    @property
    def batch_invariant(self) -> bool:
        return self._whole.options["batch_invariant"]


class ExpertsShard(PartOfLayer):
    """It is called like the whole layer, with the same expert ids, and the outputs of all shards sum to the layer's.

    Attributes:
        expert_range: The experts that it holds.
        inner_range: The rows of gate and up, and the columns of down, that it holds of each.
        local: Those weights, with the experts numbered from 0; None if either range is empty.
    """

    _place: torch.Tensor

    def __init__(self, whole: Whole, share: Share, local: Fp4Experts | None, device: torch.device):
        super().__init__()
        self._whole, self._share, self.local = whole, share, local
        self.expert_range, self.inner_range = whole.ranges(share)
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
        """As for `Fp4Experts`."""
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
        check_tensors(x=x, topk_ids=ids, topk_weights=weights)
        check_shape("x", x, "T", self.hidden_size)
        check_shape("topk_ids", ids, x.shape[0], "k")
        if not 1 <= ids.shape[1] <= MAX_TOP_K:
            raise ValueError(f"topk_ids must be [T, k] with k from 1 to {MAX_TOP_K}, got {tuple(ids.shape)}")
        check_shape("topk_weights", weights, *ids.shape)
        for name, value in ("x", x), ("topk_ids", ids), ("topk_weights", weights):
            if value.device != self.device:
                raise ValueError(f"{name} is on {value.device} and the layer's weights are on {self.device}")
        check_activations("x", x.dtype, x.is_cuda)
        check_dtype("topk_ids", ids, INDICES)
        check_dtype("topk_weights", weights, FLOATS)


def stream_shard(
    read: Callable[[int, range], Mapping[str, Projection]], whole: Whole, share: Share, device: torch.device
) -> ExpertsShard:
    """Build a shard from `read(e, inner)`, that slice of expert e, holding only one expert unpacked at a time."""
    experts, inner = whole.ranges(share)

    def read_local(index: int) -> dict[str, Projection]:
        projections = dict(read(experts[index], inner))
        if share.tensor.rank:  # the first slice, which is never empty, alone adds the down bias
            projections["down"] = replace(projections["down"], bias=None)
        return projections

    options = whole.options | {"total_experts": whole.routed_experts}
    local = stream_experts(read_local, len(experts), device, **options) if experts and inner else None
    return ExpertsShard(whole, share, local, device)


def as_shard(layer: Fp4Experts) -> ExpertsShard:
    """The shard that is all of `layer`, and shares its weights."""
    whole = Whole(
        layer.format, layer.num_experts, layer.hidden_size, layer.inner_size, layer._spec.gated, layer._options()
    )
    return ExpertsShard(whole, Share(), layer, layer.device)


def cut_shard(shard: ExpertsShard, share: Share) -> ExpertsShard:
    """A copy of `share`, which must keep every cut that `shard` has. Where nothing is cut away, `shard` itself."""
    assert all(old in (UNCUT, new) for old, new in zip(shard._share, share, strict=True))
    if share == shard._share:
        return shard

    def read(expert: int, inner: range) -> dict[str, Projection]:
        assert shard.local is not None
        index, start = expert - shard.expert_range.start, shard.inner_range.start
        one = slice(index, index + 1)
        stacks = shard.local._up.read(one) | shard.local._down.read(one)
        projections = {name: stack[0] for name, stack in stacks.items()}
        return narrow_inner(projections, range(inner.start - start, inner.stop - start))

    return stream_shard(read, shard._whole, share, shard.device)


def refuse_partial(layer: nn.Module) -> None:
    """For a model that is about to take `layer`'s output for the whole sum."""
    if isinstance(layer, ExpertsShard) and layer._share != Share():
        calls = " and ".join(f"nibblemoe.parallel.{kind}_parallel" for kind in layer._share.kinds)
        raise RuntimeError(f"this model holds only {layer.extra_repr()}: pass it to {calls} before running it")
