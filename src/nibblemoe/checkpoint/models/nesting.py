"""Where in a config the language model's settings are, and what they are called in transformers."""

from nibblemoe.checkpoint.errors import CheckpointError
from nibblemoe.checkpoint.models.values import Settings, section, word

PARTS = "thinker_config", "text_config", "llm_config", "language_config"  # from the outside in
_MISTRAL_KEYS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "expert_hidden_dim": "moe_intermediate_size",
    "activation": "hidden_act",
}


def nested(top: Settings, where: str) -> list[Settings]:
    """The whole config, the language model's part last, and any that lie between."""
    parts = [top]
    if top.get("thinker_config", {}) is None:  # transformers would take it for the model
        raise CheckpointError(f"{where}: thinker_config must be a JSON object, got None")
    for key in PARTS:
        if part := section(parts[-1], key, where):
            parts.append(part)
    for part in parts:
        if not isinstance(name := part.get("model_type"), str | None):
            raise CheckpointError(f"{where}: model_type must be a string, got {name!r}")
    return parts


def translated(text: Settings, where: str) -> Settings:
    """The configs that come with a maker's own code, under transformers' keys."""
    if "dim" in text and "moe" in text and word(text.get("model_type")) in ("", "transformer"):  # Mistral's params.json
        flat = {key: value for key, value in text.items() if key != "moe"} | section(text, "moe", where)
        model_type = "deepseek_v3" if "expert_hidden_dim" in flat else "mixtral"
        return {_MISTRAL_KEYS.get(key, key): value for key, value in flat.items()} | {"model_type": model_type}
    if "model_type" not in text and {"experts_per_token", "initial_context_length"} <= text.keys():
        return text | {"model_type": "gpt_oss"}
    return text


def overridden(text: Settings, overrides: Settings) -> Settings:
    """The language model's part with a caller's changes, which may be nested as the config is."""
    text = text | {key: value for key, value in overrides.items() if key not in PARTS}
    for key in PARTS:
        if isinstance(inner := overrides.get(key), dict):
            text = overridden(text, inner)
    return text


def layer_settings(text: Settings, layer: int | None, where: str) -> Settings:
    """With what Puzzle's block_configs, or transformers' per_layer_config, has for this layer."""
    if not isinstance(blocks := text.get("block_configs"), list | None):
        raise CheckpointError(f"{where}: block_configs must be a list, got {blocks!r}")
    entries = [("block_configs", str(index), own) for index, own in enumerate(blocks or ())]
    entries += [("per_layer_config", *entry) for entry in section(text, "per_layer_config", where).items()]
    for key, index, own in entries:
        if not isinstance(own, dict):
            raise CheckpointError(f"{where}: each entry of {key} must be a JSON object, got {own!r}")
        if str(index).lstrip("0") == str(layer).lstrip("0"):
            text = text | {name: value for name, value in own.items() if value is not None}
    return text
