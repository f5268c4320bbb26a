"""Every private name of transformers or PEFT that we use, so that a new release has one file to be checked against."""

import copy
from operator import attrgetter, methodcaller
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.integrations.accelerate import _get_device_map

resolve_device_map = _get_device_map  # (model, device_map, max_memory, quantiser)
unmoved_arguments = attrgetter("_skip_keys_device_placement")  # of a model: those that do not follow a device map
ignored_tensors = attrgetter("_keys_to_ignore_on_load_unexpected")  # of a model: patterns, or None
post_expert_norm = attrgetter("_apply_post_expert_norm")  # of an experts class: (module, rows, expert ids)
takes_standard_cache = methodcaller("_supports_default_dynamic_cache")  # of a model
decode_floats = PreTrainedConfig._decode_special_floats  # a copy of a config's JSON, with its infinities
attention_name = attrgetter("_attn_implementation")  # of a config


def with_attention(config: PreTrainedConfig, name: str) -> PreTrainedConfig:
    config = copy.copy(config)
    config._attn_implementation_internal = name  # the property would also set the sub-configs, which copies share
    return config


def from_config(kind: type[PreTrainedModel], config: PreTrainedConfig, **options: Any) -> PreTrainedModel:
    return kind._from_config(config, **options)


def mark_unmodified(config: GenerationConfig) -> None:
    config._original_object_hash = hash(config)


def float32_patterns(model: PreTrainedModel, dtype: torch.dtype) -> list[str]:
    """Those of the tensors that stay in float32 in a model of `dtype`."""
    return [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]


def mark_initialized(tensor: Any) -> None:
    tensor._is_hf_initialized = True


def set_conversions(model: PreTrainedModel, transforms: list[Any]) -> None:
    """The renamings and conversions that saving undoes."""
    model._weight_conversions = transforms


def gate_function(experts: torch.nn.Module) -> Any:
    """From rows of gate and up together to their activation. None if the module has only an `act_fn`."""
    return getattr(experts, "_apply_gate", None)


def is_callers_cache(cache: Any) -> bool:
    return getattr(cache, "_is_user_defined", False)


def mask_length(config: GenerationConfig) -> int:
    """Of an attention mask that `generate` has dropped for being all ones, or else -1."""
    return getattr(config, "_mask_length", -1)


padding_token = attrgetter("_pad_token_tensor")  # of a call's generation config


def is_adapted(model: PreTrainedModel) -> bool:
    """Whether transformers counts an adapter as the model's own, to switch and to save."""
    return getattr(model, "_hf_peft_config_loaded", False)


def mark_adapted(model: PreTrainedModel) -> None:
    model._hf_peft_config_loaded = True


def register_lora_layer(config: Any, target: type, layer: type) -> None:
    config._register_custom_module({target: layer})
