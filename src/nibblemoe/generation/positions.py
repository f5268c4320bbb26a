"""How many tokens a model can attend to."""

from collections.abc import Mapping, Sized
from typing import Any

_KEYS = ("max_position_embeddings", "max_seq_len", "max_sequence_length", "seq_length", "model_max_length")


def max_positions(config: Mapping[str, Any]) -> int | None:
    """The limit that a language model's config states, as its RoPE scaling stretches it. None if it states none."""
    stated = next((value for key in _KEYS if (value := _positive(config.get(key)))), None)
    if stated is None:
        return None
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    ropes = [rope, *rope.values()] if isinstance(rope, Mapping) else []  # one, or one for each kind of layer
    return int(max([stated, *(_stretched(stated, each) for each in ropes if isinstance(each, Mapping))]))


def room_for(prompt: Sized, positions: int | None, wanted: int) -> int:
    """As many of `wanted` new tokens as fit after `prompt`."""
    return wanted if positions is None else min(wanted, positions - len(prompt))


def _stretched(stated: float, rope: Mapping[str, Any]) -> float:
    """YaRN's factor may or may not be in the stated length already. That of llama3 and longrope always is."""
    kind, factor = rope.get("rope_type", rope.get("type")), _positive(rope.get("factor")) or 1
    if kind not in ("linear", "dynamic", "yarn", "deepseek_yarn"):
        return stated
    return factor * (_positive(rope.get("original_max_position_embeddings")) or stated)


def _positive(value: Any) -> float | None:
    return value if type(value) in (int, float) and 0 < value < 2**63 else None
