"""Cuts a layer, or every layer of a model, among the ranks of a group."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, TypeVar, overload

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from nibblemoe.layers.shard import ExpertsShard, Local, as_shard, cut_shard
from nibblemoe.layers.share import UNCUT, ShardArgument, Share
from nibblemoe.parallel.experts import ParallelExperts
from nibblemoe.parallel.ranks import Ranks

Layer = Local | ExpertsShard | ParallelExperts
Model = TypeVar("Model", bound=nn.Module)

_LOCAL_OPTIONS = ("portable", "total_experts")  # which choose kernels, and may differ between ranks


@overload
def expert_parallel(
    experts: Layer, group: dist.ProcessGroup | DeviceMesh | None = None, *, replicated: bool = False
) -> ParallelExperts: ...
@overload
def expert_parallel(
    experts: Model, group: dist.ProcessGroup | DeviceMesh | None = None, *, replicated: bool = False
) -> Model: ...
def expert_parallel(experts: nn.Module, group: Any = None, *, replicated: bool = False) -> nn.Module:
    """Give each rank some of the experts. All ranks of the group call this, and later the result, together.

    Args:
        experts: An `Fp4Experts`, which is left as it is; this rank's shard from a loader; the result of
            `tensor_parallel`; or a model that holds any of these, which is changed in place and returned.
        group: A process group or one dimension of a `DeviceMesh`; by default, all ranks.
        replicated: By default each rank brings its own tokens, which travel to their experts by all-to-all. With
            True all ranks bring the same tokens, and a call is one all-reduce that never waits for the device.

    Raises:
        ValueError: On every rank, if their layers differ in sizes or options, or one holds another rank's shard.
    """
    if not isinstance(replicated, bool):
        raise TypeError(f"replicated must be True or False, got {replicated!r}")
    return _split(experts, "expert", group, replicated)


@overload
def tensor_parallel(experts: Layer, group: dist.ProcessGroup | DeviceMesh | None = None) -> ParallelExperts: ...
@overload
def tensor_parallel(experts: Model, group: dist.ProcessGroup | DeviceMesh | None = None) -> Model: ...
def tensor_parallel(experts: nn.Module, group: Any = None) -> nn.Module:
    """Give each rank a slice of every expert's inner size. All ranks bring the same tokens; a call is one all-reduce.

    The arguments and errors are those of `expert_parallel`, whose result may be passed here.
    """
    return _split(experts, "tensor", group, replicated=False)


def shard_experts(experts: Local, shard: ShardArgument) -> ExpertsShard:
    """The share of `experts` that the loaders would read for `shard`. It needs no process group."""
    if not isinstance(experts, Local):
        raise TypeError(f"experts must be an Fp4Experts, got {type(experts).__name__}")
    if not _has_weights(experts):
        raise ValueError("experts has no weights yet: call load_state_dict first")
    return cut_shard(as_shard(experts), Share.parse(shard))


def _split(root: nn.Module, kind: str, group: Any, replicated: bool) -> nn.Module:
    if not isinstance(root, nn.Module):
        raise TypeError(f"experts must be an Fp4Experts or a model that holds some, got {type(root).__name__}")
    ranks, names = Ranks.of(group), list(_layer_names(root))
    _check_together(root, names, kind, ranks, replicated)
    if isinstance(root, Layer):
        return _joined(root, kind, ranks, replicated)
    for name in names:  # each layer is released before the next is cut
        root.set_submodule(name, _joined(root.get_submodule(name), kind, ranks, replicated))
    return root


def _layer_names(module: nn.Module, name: str = "") -> Iterator[str]:
    if isinstance(module, Layer):
        yield name
        return
    for child_name, child in module._modules.items():  # named_children() would skip a layer's second use
        if child is not None:
            yield from _layer_names(child, f"{name}.{child_name}" if name else child_name)


def _as_parallel(layer: nn.Module) -> ParallelExperts:
    if isinstance(layer, Local):
        layer = as_shard(layer)
    if isinstance(layer, ExpertsShard):
        layer = ParallelExperts(layer, {}, replicated=False)
    assert isinstance(layer, ParallelExperts)
    return layer


def _joined(layer: nn.Module, kind: str, ranks: Ranks, replicated: bool) -> ParallelExperts:
    before = _as_parallel(layer)
    shard = cut_shard(before.shard, before.shard._share._replace(**{kind: ranks.cut}))
    return ParallelExperts(shard, before._ranks | {kind: ranks}, replicated or before._replicated).train(layer.training)


def _check_together(root: nn.Module, names: list[str], kind: str, ranks: Ranks, replicated: bool) -> None:
    """Every rank learns what the others hold, so that all raise the same error and none is left waiting."""
    layers = {name or "the layer": _as_parallel(root.get_submodule(name)) for name in names}
    faults = [f"{name} {fault}" for name, layer in layers.items() if (fault := _fault(layer, kind, ranks))]
    if not layers:
        faults.append(f"this {type(root).__name__} holds no Fp4Experts")
    facts = [f"called {kind}_parallel" + " with replicated=True" * replicated, f"has {len(layers)} layers"]
    for name, layer in layers.items():
        facts += [f"has {key}={value!r} in {name}" for key, value in _traits(layer, kind).items()]

    device = next((layer.device for layer in layers.values()), torch.device("cpu"))
    reports = dict(zip(ranks.members, ranks.gather((faults, facts), device), strict=True))
    first = ranks.members[0]
    for member, (faults, _) in reports.items():
        if faults:
            raise ValueError(f"on rank {member}, {faults[0]}")
    for member, (_, facts) in reports.items():
        for expected, fact in zip_longest(reports[first][1], facts):
            if fact != expected:
                raise ValueError(f"the ranks disagree: rank {first} {expected}, and rank {member} {fact}")


def _fault(layer: ParallelExperts, kind: str, ranks: Ranks) -> str | None:
    """Why this rank's layer cannot be cut among `ranks`, if it cannot."""
    if kind in layer._ranks:
        return f"is {kind}-parallel already"
    for other in layer._ranks.values():
        if len(common := sorted(set(other.members) & set(ranks.members))) > 1:
            return f"would have ranks {common} in both its groups; use the two dimensions of a DeviceMesh"
    if (held := getattr(layer.shard._share, kind)) not in (UNCUT, ranks.cut):
        return f"is the shard {(kind, *held)}, and this rank's is {(kind, *ranks.cut)}"
    if layer.shard.local is not None and not _has_weights(layer.shard.local):
        return "has no weights yet: call load_state_dict first"
    return None


def _traits(layer: ParallelExperts, kind: str) -> dict[str, Any]:
    """What must be the same on all the ranks of one group."""
    sizes = dict(vars(layer._whole))
    options = {key: value for key, value in sorted(sizes.pop("options").items()) if key not in _LOCAL_OPTIONS}
    other = "tensor" if kind == "expert" else "expert"
    shard = other, *getattr(layer.shard._share, other)
    return sizes | options | {"shard": shard, "replicated": layer._replicated, "device": layer.device.type}


def _has_weights(layer: Local) -> bool:
    return layer._spec_text is not None
