"""The language model that a config describes, on the meta device. No code from a checkpoint runs."""

from __future__ import annotations

import re
from typing import Any, NoReturn

import torch
import transformers
from torch import nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, initialization

from nibblemoe.checkpoint.errors import CheckpointError, blaming, one_line
from nibblemoe.checkpoint.models.config import ModelConfig
from nibblemoe.checkpoint.models.families import FAMILIES, Family
from nibblemoe.integrations.transformers import _private

_GENERATION_CONFIG = "generation_config.json"
_CLASSES = {"qwen3_omni_moe_thinker": "Qwen3OmniMoeThinkerForConditionalGeneration"}


class Skipped(nn.Module):
    """Stands where a multimodal model's tower would be."""

    def __init__(self, name: str):
        super().__init__()
        self.name = name

    def forward(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise RuntimeError(f"{self.name} was not loaded: load_model runs a multimodal model on text only")


def build_skeleton(stored: ModelConfig, dtype: torch.dtype, attn_implementation: str | None) -> PreTrainedModel:
    """Parameters are meta tensors. Buffers that no checkpoint holds, such as rotary frequencies, have their values."""
    source, where = stored.source, stored.where
    model_class, config = _language_model(_read_config(stored), where)
    try:
        with torch.device("meta"), initialization.meta_device_safe_creation_ops():
            model = _private.from_config(model_class, config, dtype=dtype, attn_implementation=attn_implementation)
    except (ValueError, TypeError, LookupError, ArithmeticError, RuntimeError) as error:
        cause = f"{error} is not a name that it knows" if isinstance(error, KeyError) else one_line(error)
        raise CheckpointError(f"{where}: transformers cannot build a {model_class.__name__}: {cause}") from error
    model.name_or_path = model.config.name_or_path = source.name
    if model.can_generate() and source.read_json(_GENERATION_CONFIG) is not None:
        with blaming(source.where(_GENERATION_CONFIG), ValueError, TypeError):
            model.generation_config = GenerationConfig.from_pretrained(source.root)
    _drop_towers(model)
    _keep_in_float32(model, dtype)
    _compute_buffers(model)
    return model.eval().requires_grad_(False)


def _read_config(stored: ModelConfig) -> PreTrainedConfig:
    where, model_type = stored.where, str(stored.top.get("model_type"))
    known = FAMILIES.get(model_type, Family()).runs_as or model_type
    if known not in transformers.CONFIG_MAPPING:
        raise CheckpointError(
            f"{where}: model_type {model_type!r} is not known to transformers {transformers.__version__}, "
            "so the model and its activation cannot be identified"
        )
    with blaming(f"{where}: transformers refuses it", Exception):  # its validators' errors share no narrower base
        fields, _ = PreTrainedConfig.get_config_dict(stored.source.root)
        config = transformers.CONFIG_MAPPING[known].from_dict(fields | {"model_type": known})
    config = getattr(config, "thinker_config", config)
    for part in config, config.get_text_config():
        for key in "quantization_config", "auto_map":
            vars(part).pop(key, None)
    return config


def _language_model(config: PreTrainedConfig, where: str) -> tuple[type[PreTrainedModel], PreTrainedConfig]:
    """The class that generates text, or for a model that does not, the class that the config names."""
    for classes in (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING,
    ):
        if type(config) in classes:
            model_class, text = classes[type(config)], config.get_text_config()
            if text is config or model_class.config_class is not type(text):
                return model_class, config
            text.tie_word_embeddings = any(getattr(part, "tie_word_embeddings", False) for part in (config, text))
            return model_class, text
    for name in [_CLASSES.get(config.model_type, ""), *(config.architectures or ())]:
        if hasattr(transformers, name) and getattr(transformers, name).config_class is type(config):
            return getattr(transformers, name), config
    raise CheckpointError(f"{where}: transformers has no language model for model_type {config.model_type!r}")


def _drop_towers(model: PreTrainedModel) -> None:
    """Keep the modules that are built from the text config, those that hold them, a decoder and the head."""
    text = model.config.get_text_config()
    if text is model.config:
        return
    kept = {model.get_output_embeddings(), getattr(model.base_model, "decoder", None)}

    def drop(parent: nn.Module, prefix: str) -> None:
        for name, child in parent.named_children():
            if child in kept or _is_built_from(child, text):
                continue
            if any(_is_built_from(module, text) for module in child.modules()):
                drop(child, f"{prefix}{name}.")
            elif any(True for _ in child.parameters()):
                setattr(parent, name, Skipped(prefix + name))

    drop(model, "")
    for path in [path for path, _ in model.named_modules() if path.endswith(".vision_moe.experts")]:
        model.set_submodule(path, Skipped(path))


def _is_built_from(module: nn.Module, config: PreTrainedConfig) -> bool:
    return isinstance(module, PreTrainedModel) and type(module.config) is type(config)


def _keep_in_float32(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """The tensors, such as a router's bias, that the family does not round to 16 bits."""
    patterns = _private.float32_patterns(model, dtype)
    for name, tensor in model.state_dict(keep_vars=True).items():
        # In transformers 5.17 this family's float32 norms would pass float32 on to layers that refuse it.
        if model.config.model_type == "deepseek_v4" and name.endswith("norm.weight"):
            continue
        if tensor.is_floating_point() and any(re.search(pattern, name) for pattern in patterns):
            tensor.data = tensor.data.float()


def _compute_buffers(model: PreTrainedModel) -> None:
    """transformers fills them in `initialize_weights`, which passes over the tensors that are marked as done."""
    for tensor in model.state_dict(keep_vars=True).values():
        _private.mark_initialized(tensor)
    for name, buffer in list(model.named_non_persistent_buffers()):
        owner, _, field = name.rpartition(".")
        setattr(model.get_submodule(owner), field, torch.empty(buffer.shape, dtype=buffer.dtype, device="cpu"))
    model.initialize_weights()
