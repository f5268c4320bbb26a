"""The op `nibblemoe::offloaded_fp4_experts`: the layer, on weights that come from the host through an `ExpertCache`.

Its result depends on its arguments alone, whatever the cache holds. So to the compiler it has no state.
"""

from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch

from nibblemoe.kernels.spec import Packed
from nibblemoe.ops.cache import ExpertCache
from nibblemoe.ops.checks import check_tensors
from nibblemoe.ops.experts import checked, define_layer
from nibblemoe.ops.library import gpu_kernels


@dataclass(frozen=True)
class Place:
    """A layer's, in a cache. The op finds it by the address of the layer's weights, for as long as it is held."""

    cache: ExpertCache
    layer: int

    def __post_init__(self) -> None:
        up, _ = self.cache.layers[self.layer]
        _places[up.mapped.data_ptr()] = self


_places: WeakValueDictionary[int, Place] = WeakValueDictionary()


def _run(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *stored: Any) -> torch.Tensor:
    layer = checked(stored[8], x, ids, weights, stored[0])
    if (place := _places.get(stored[0].data_ptr())) is None:
        raise RuntimeError("these are not the weights of an offloaded layer: its op cannot outlive it, or be exported")
    up, down = Packed(place.cache.pool[0], *stored[1:4]), Packed(place.cache.pool[1], *stored[5:8])
    with place.cache.holding(place.layer, ids) as slots:
        return gpu_kernels("moe.experts").run_experts(layer, x, ids, weights, up, down, slots)


_op = define_layer("offloaded_fp4_experts", _run)


def offloaded_fp4_experts(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, up: Packed, down: Packed, layer: str
) -> torch.Tensor:
    check_tensors(x=x, topk_ids=ids, topk_weights=weights)
    return _op(x, ids, weights, *up, *down, layer)
