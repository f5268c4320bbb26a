"""A caller's changes to a config. Each is made as transformers makes it, and one that would be lost is an error."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from nibblemoe.checkpoint.errors import one_line

_FIXED = ("model_type", "quantization_config", "dtype", "torch_dtype", "transformers_weights")
_KEYWORDS = "device dtype quantize dense method precision batch_invariant device_map max_memory experts_device shard"
_KEYWORDS += " expert_cache attn_implementation revision subfolder cache_dir local_files_only token"


def apply_overrides(config: PreTrainedConfig, overrides: Mapping[str, Any]) -> None:
    """A multimodal model's language model takes those that it has, without their being nested."""
    parts = [config] if (text := config.get_text_config()) is config else [config, text]
    for key, value in overrides.items():
        if not (owners := [part for part in parts if key in _settings(part)]):
            close = difflib.get_close_matches(key, [*_KEYWORDS.split(), *_settings(config), *_settings(text)], 1)
            raise TypeError(
                f"unexpected keyword argument {key!r}: it is neither one of load_model's nor a setting of "
                f"{type(config).__name__} that can be changed" + "".join(f"; did you mean {each!r}?" for each in close)
            )
        for part in owners:
            _set(part, key, value)


def _set(config: PreTrainedConfig, key: str, value: Any) -> None:
    old = getattr(config, key, None)
    if isinstance(old, PreTrainedConfig):
        if not isinstance(value, Mapping):
            raise TypeError(f"{key} must be a dict of the settings to change, got {type(value).__name__}")
        return apply_overrides(old, value)
    if key in ("rope_parameters", "rope_scaling") and isinstance(value, dict) and isinstance(old, dict):
        value = {name: old[name] for name in ("rope_theta", "partial_rotary_factor") if name in old} | value
    try:
        setattr(config, key, value)
    except Exception as error:  # its validators' errors share no narrower base
        raise ValueError(f"transformers refuses {key}={value!r}: {one_line(error)}") from error


def _settings(config: PreTrainedConfig) -> set[str]:
    settable = (name for name in dir(type(config)) if getattr(getattr(type(config), name, None), "fset", None))
    names = {*vars(config), *config.attribute_map, *settable}
    return {name for name in names if not name.startswith("_") and name not in _FIXED}


def differences(config: PreTrainedConfig, original: PreTrainedConfig) -> dict[str, Any]:
    """The overrides that make `original` into `config`."""
    found: dict[str, Any] = {}
    before = vars(original) | {"output_attentions": original.output_attentions}
    for key, value in (vars(config) | {"output_attentions": config.output_attentions}).items():
        if key.startswith("_") or key in ("dtype", "transformers_version", "name_or_path"):
            continue
        if isinstance(value, PreTrainedConfig) and isinstance(before.get(key), PreTrainedConfig):
            found |= {key: inner} if (inner := differences(value, before[key])) else {}
        elif key not in before or value != before[key]:
            found[key] = value
    return found
