"""The stored form of a layer: `NAME.codes`, `NAME.scales`, `NAME.global_scale` and an optional `NAME.bias`.

State dicts and pickles hold this and never a device's layout. What one release stores, every later one opens.
"""

from collections.abc import Mapping

import torch

from nibblemoe.formats import Fp4Tensor
from nibblemoe.layers.store import Projection, WeightStore, expert_groups


def to_tensors(projections: Mapping[str, Projection]) -> dict[str, torch.Tensor]:
    tensors = {}
    for name, projection in projections.items():
        for field in "codes", "scales", "global_scale":
            tensors[f"{name}.{field}"] = getattr(projection.weight, field)
        if projection.bias is not None:
            tensors[f"{name}.bias"] = projection.bias
    return tensors


def from_tensors(tensors: Mapping[str, torch.Tensor]) -> dict[str, Projection]:
    return {
        name: Projection(
            Fp4Tensor(tensors[f"{name}.codes"], tensors[f"{name}.scales"], tensors[f"{name}.global_scale"]),
            tensors.get(f"{name}.bias"),
        )
        for name in (key.removesuffix(".codes") for key in tensors if key.endswith(".codes"))
    }


def template(store: WeightStore) -> dict[str, torch.Tensor]:
    """The store's stored form as meta tensors."""
    empty = WeightStore(store.geometry, store.biased, torch.device("meta"))
    return to_tensors(empty.read(slice(None)))


def export(store: WeightStore) -> dict[str, torch.Tensor]:
    """The store's stored form, in new tensors on its device; meta tensors while it is not filled."""
    device = store.weights.device if store.filled else "meta"
    tensors = {key: torch.empty(like.shape, dtype=like.dtype, device=device) for key, like in template(store).items()}
    if store.filled:
        for experts in expert_groups(store.geometry.experts):
            for key, part in to_tensors(store.read(experts)).items():
                tensors[key][experts] = part
    return tensors


def mismatch(key: str, given: object, like: torch.Tensor) -> str | None:
    """Why `given` cannot take the place of the stored tensor `like`, if it cannot."""
    if not isinstance(given, torch.Tensor):
        return f"{key} must be a tensor, got {type(given).__name__}"
    if given.shape != like.shape:
        return f"size mismatch for {key}: expected {tuple(like.shape)}, got {tuple(given.shape)}"
    if given.dtype != like.dtype and not (key.endswith(".bias") and given.is_floating_point()):
        return f"{key} must be {like.dtype}, got {given.dtype}"
    return None
