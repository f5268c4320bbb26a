"""The stored form of a layer: `NAME.codes`, `NAME.scales`, `NAME.global_scale`, and optionally `NAME.bias` and
`NAME.input_scale`. A linear layer's one projection has no name.

State dicts and pickles hold this and never a device's layout. What one release stores, every later one opens.
"""

from collections.abc import Mapping

import torch

from nibblemoe.formats import Fp4Tensor
from nibblemoe.layers.store import Projection, WeightStore, expert_groups


def key_of(name: str, field: str) -> str:
    return f"{name}.{field}" if name else field


def is_optional(key: str) -> bool:
    """Whether a state dict may have or lack this key, however the layer was built."""
    return key.endswith("input_scale")


def to_tensors(projections: Mapping[str, Projection]) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for name, projection in projections.items():
        fields = vars(projection.weight) | {"bias": projection.bias, "input_scale": projection.input_scale}
        tensors |= {key_of(name, field): tensor for field, tensor in fields.items() if tensor is not None}
    return tensors


def from_tensors(tensors: Mapping[str, torch.Tensor]) -> dict[str, Projection]:
    return {
        name: Projection(
            Fp4Tensor(*(tensors[key_of(name, field)] for field in ("codes", "scales", "global_scale"))),
            tensors.get(key_of(name, "bias")),
            tensors.get(key_of(name, "input_scale")),
        )
        for name in (key.rpartition(".")[0] for key in tensors if key.endswith("codes"))
    }


def template(store: WeightStore) -> dict[str, torch.Tensor]:
    """Every key that the store takes, as meta tensors."""
    empty = WeightStore(store.geometry, store.biased, torch.device("meta"))
    tensors = to_tensors(empty.read(slice(None)))
    return tensors if store.geometry.stacked else {key: tensor[0] for key, tensor in tensors.items()}


def export(store: WeightStore, device: torch.device | None = None) -> dict[str, torch.Tensor]:
    """The store's stored form, in new tensors on its device or on this one; meta tensors while it is not filled."""
    device = (device or store.weights.device) if store.filled else torch.device("meta")
    tensors = {key: torch.empty(like.shape, dtype=like.dtype, device=device) for key, like in template(store).items()}
    if store.filled:
        for experts in expert_groups(store.geometry.experts):
            for key, part in to_tensors(store.read(experts)).items():
                (tensors[key] if store.geometry.stacked else tensors[key][None])[experts] = part
    return {key: tensor for key, tensor in tensors.items() if not is_optional(key) or (store.filled and tensor.any())}


def mismatch(key: str, given: object, like: torch.Tensor) -> str | None:
    """Why `given` cannot take the place of the stored tensor `like`, if it cannot."""
    if not isinstance(given, torch.Tensor):
        return f"{key} must be a tensor, got {type(given).__name__}"
    if given.shape != like.shape:
        return f"size mismatch for {key}: expected {tuple(like.shape)}, got {tuple(given.shape)}"
    if given.dtype != like.dtype and not (key.endswith(("bias", "input_scale")) and given.is_floating_point()):
        return f"{key} must be {like.dtype}, got {given.dtype}"
    return None
