"""A layer whose weights lie in pinned host memory, and which runs on the GPU all the same."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from typing import Any, Self

import torch
from torch import nn

from nibblemoe.layers import stored_form
from nibblemoe.layers.experts import Fp4Experts
from nibblemoe.layers.store import Projection
from nibblemoe.ops.cache import ExpertCache, fewest_slots
from nibblemoe.ops.offloaded import Place, offloaded_fp4_experts
from nibblemoe.ops.pinned import Pinned, pinned_copy

_log = logging.getLogger("nibblemoe")


class OffloadedExperts(Fp4Experts):
    """Its stores' weights are `Pinned.mapped`, so all that reads them works across the bus. Calls go through a cache.

    Its state dict is on the host. A pickle or a copy is a plain layer on the CPU, and so is this one once it is moved.
    """

    def __init__(self, layer: Fp4Experts):
        """It takes the place of `layer`, which is on a GPU, and which stays whole if memory cannot be pinned."""
        pinned = tuple(pinned_copy(store.weights) for store in layer._stores())
        vars(self).update(vars(layer))
        for store, each in zip(self._stores(), pinned, strict=True):
            store.weights = each.mapped
        self._pinned: tuple[Pinned, ...] = pinned
        self._place: Place | None = None

    def forward(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        if self._place is None:
            return super().forward(x, topk_ids, topk_weights)
        if isinstance(x, torch.Tensor) and x.is_cpu:  # as for experts that run on the host
            return self.forward(*(each.to(self.device) for each in (x, topk_ids, topk_weights))).cpu()
        return offloaded_fp4_experts(x, topk_ids, topk_weights, self._up.packed, self._down.packed, self._filled_spec())

    @property
    def cache(self) -> ExpertCache | None:
        return None if self._place is None else self._place.cache

    def _tensors(self) -> dict[str, torch.Tensor]:
        device = torch.device("cpu") if self._pinned else None
        return {key: each for store in self._stores() for key, each in stored_form.export(store, device).items()}

    def _fill(self, projections: Mapping[str, Projection], device: torch.device) -> None:
        if self._place is None:
            return super()._fill(projections, self.device if self._pinned else device)
        with self._place.cache.turn():
            super()._fill(projections, self.device)
            self._place.cache.reload(self._place.layer)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        before = self.device
        if super()._apply(fn, recurse).device != before:
            if self._place is not None:
                self._place.cache.release(self._place.layer)
            self._pinned, self._place = (), None
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        plain = memo[id(self)] = object.__new__(Fp4Experts)
        state = self.__getstate__()
        plain.__setstate__(state | {"module": deepcopy(state["module"], memo)})
        return plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (Fp4Experts,), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state["module"] = {name: value for name, value in state["module"].items() if name not in ("_pinned", "_place")}
        if self._place is not None and self._place.layer == 0:
            _log.warning("a copy of offloaded experts runs on the CPU, which is slower; load_model pins them again")
        return state


def share_cache(layers: Iterable[OffloadedExperts], size: Callable[[torch.device], int]) -> None:
    """Give those on each GPU a pool of `size(gpu)` bytes, or the buffers that they need if that is more.

    Layers of different shapes get a part each.
    """
    groups: dict[torch.device, dict[Any, list[OffloadedExperts]]] = defaultdict(lambda: defaultdict(list))
    for layer in layers:
        groups[layer.device][tuple(each.host.shape for each in layer._pinned)].append(layer)
    for device, by_shape in groups.items():
        total = sum(each.host.nbytes for alike in by_shape.values() for layer in alike for each in layer._pinned)
        wanted = size(device)
        for alike in by_shape.values():
            count, experts = len(alike), alike[0].num_experts
            slots = max(count * experts * wanted // total, fewest_slots(count, experts))
            cache = ExpertCache([layer._pinned for layer in alike], slots)
            for index, layer in enumerate(alike):
                layer._place = Place(cache, index)


def caches_in(modules: Iterable[nn.Module]) -> list[ExpertCache]:
    found = (module.cache for module in modules if isinstance(module, OffloadedExperts))
    return [cache for cache in dict.fromkeys(found) if cache is not None]
