"""A config's values, each read as the type that it must have."""

from dataclasses import dataclass
from typing import Any

from nibblemoe.checkpoint.errors import CheckpointError

Settings = dict[str, Any]


@dataclass(frozen=True)
class Claim:
    """A size according to the config, not yet checked against the tensors."""

    key: str
    value: int

    def __str__(self) -> str:
        return f"{self.key}={self.value}"


def word(value: object) -> str:
    return "" if value is None else str(value).strip().lower()


def section(config: Settings, key: str, where: str) -> Settings:
    if not isinstance(value := config.get(key), dict | None):
        raise CheckpointError(f"{where}: {key} must be a JSON object, got {value!r}")
    return value or {}


def of_layer(config: Settings, key: str, layer: int | None, where: str) -> Any:
    """A list has an entry for each layer, and may leave out the draft layers that follow the model's own."""
    if not isinstance(value := config.get(key), list):
        return value
    if layer is not None and 0 <= layer < len(value):
        return value[layer]
    if layer is not None and value and not (type(count := config.get("num_hidden_layers")) is int and layer >= count):
        raise CheckpointError(f"{where}: {key} has {len(value)} entries, and none for layer {layer}")
    return None


def size(config: Settings, key: str | None, layer: int | None, where: str) -> Claim | None:
    if key is None or (value := of_layer(config, key, layer, where)) is None:
        return None
    if type(value) not in (int, float) or not value > 0 or value % 1 != 0:
        raise CheckpointError(f"{where}: {key} must be a positive whole number, got {value!r}")
    return Claim(key, int(value))
