"""The language model that a config describes, on the meta device. No code from a checkpoint runs."""

from __future__ import annotations

import copy
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, initialization

from nibblemoe.checkpoint.errors import CheckpointError, UnknownModelError, listed, one_line
from nibblemoe.checkpoint.models.config import ModelConfig, Probe
from nibblemoe.checkpoint.models.function import about_function, unheeded
from nibblemoe.integrations.transformers import _private
from nibblemoe.integrations.transformers.configs import is_known, read_config, read_generation_config, unread_settings
from nibblemoe.integrations.transformers.corrections import correct_model
from nibblemoe.integrations.transformers.experts import find_experts, layer_index, probe, require_experts

MAX_BUFFER = 2**26  # elements; transformers computes buffers from the config, even those that the files hold
_CLASSES = {"qwen3_omni_moe_thinker": "Qwen3OmniMoeThinkerForConditionalGeneration"}
_OTHER_MLP = re.compile(r"shared|\.(?:down_proj|w2|fc2)\.weight")
_building = threading.Lock()


class Skipped(nn.Module):
    """Stands where a multimodal model's tower would be."""

    def __init__(self, name: str):
        super().__init__()
        self.name = name

    def forward(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise RuntimeError(f"{self.name} was not loaded: load_model runs a multimodal model on text only")


def build_skeleton(stored: ModelConfig, dtype: torch.dtype, attn_implementation: str | None) -> PreTrainedModel:
    """Parameters are meta tensors. Buffers that no checkpoint holds, such as rotary frequencies, have their values."""
    with _alone_in_float32():
        model_class, config = _chosen(stored)
        with _blaming_config(stored, model_class):
            with torch.device("meta"), initialization.meta_device_safe_creation_ops():
                model = _private.from_config(model_class, config, dtype=dtype, attn_implementation=attn_implementation)
            _drop_towers(model)
            _keep_in_float32(model, dtype)
            _compute_buffers(model, stored.where)
            correct_model(model, stored.where)
            _refuse_unheeded(model, stored)
    model.name_or_path = model.config.name_or_path = stored.source.name
    if model.can_generate():
        model.generation_config = read_generation_config(stored, model.generation_config)
    return model.eval().requires_grad_(False)


def probe_layers(stored: ModelConfig) -> dict[int | None, Probe] | None:
    """The experts that transformers builds for each layer. None if it does not know the model."""
    if not is_known(stored):
        return None
    modules = require_experts(build_skeleton(stored, torch.bfloat16, None), stored.where)
    return {layer_index(path): probe(module, stored.where) for path, module in modules.items()}


@contextmanager
def _alone_in_float32() -> Iterator[None]:
    """transformers sets and restores globals of torch as it builds, and computes buffers in the default dtype."""
    with _building:
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            torch.set_default_dtype(default)


@contextmanager
def _blaming_config(stored: ModelConfig, model_class: type) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except (ValueError, TypeError, AttributeError, AssertionError, LookupError, ArithmeticError, RuntimeError) as error:
        cause = one_line(error)
        if isinstance(error, KeyError):
            key = next((f"{key} " for key, value in stored.text.items() if (value,) == error.args), "")
            cause = f"{key}{cause} is not a name that it knows"
        raise CheckpointError(f"{stored.where}: transformers cannot build a {model_class.__name__}: {cause}") from error


def _refuse_unheeded(model: PreTrainedModel, stored: ModelConfig) -> None:
    """Settings that transformers passes over. A known family's routed experts obey them, but no other module could."""
    if not (modules := find_experts(model)):
        return
    try:
        family = probe(next(iter(modules.values())), stored.where).family
    except CheckpointError as error:
        settings = listed(f"{key}={value!r}" for key, value in about_function(stored.text))
        raise CheckpointError(f"{error}; the config has {settings or 'no setting for it'}") from None
    unread, names = unread_settings(model.config.get_text_config()), model.state_dict()
    found = ["block_configs"] if unread.get("block_configs") else []
    if stored.family is None or any(_OTHER_MLP.search(name) for name in names if ".experts." not in name):
        found += unheeded(unread, family, shared=True)
    if found:
        raise CheckpointError(
            f"{stored.where}: transformers {transformers.__version__} builds a {type(model).__name__} without regard "
            f"to {found[0]}, which could change the result; if the model does not use it, take it out"
        )


def _chosen(stored: ModelConfig) -> tuple[type[PreTrainedModel], PreTrainedConfig]:
    """The first of the language models, unless the caller has overridden `architectures`."""
    found = language_models(read_config(stored), stored.where)
    wanted = stored.overrides.get("architectures")
    for model_class, config in found.items():
        if wanted in (None, [model_class.__name__]):
            return model_class, config
    raise ValueError(
        f"architectures must be a list of one of {listed(kind.__name__ for kind in found)}, got {wanted!r}"
    )


def language_models(config: PreTrainedConfig, where: str) -> dict[type[PreTrainedModel], PreTrainedConfig]:
    """The classes that generate text, each with its config. For a model that does not, the class that it names."""
    found = {}
    for classes in (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING,
    ):
        if type(config) in classes:
            model_class, text = classes[type(config)], config.get_text_config()
            if text is config or model_class.config_class is not type(text):
                found[model_class] = config
            else:
                found[model_class] = text = copy.copy(text)
                text.tie_word_embeddings = any(getattr(part, "tie_word_embeddings", False) for part in (config, text))
    if found:
        return found
    for name in [_CLASSES.get(config.model_type, ""), *(config.architectures or ())]:
        if hasattr(transformers, name) and getattr(transformers, name).config_class is type(config):
            return {getattr(transformers, name): config}
    raise UnknownModelError(f"{where}: transformers has no language model for model_type {config.model_type!r}")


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


def _compute_buffers(model: PreTrainedModel, where: str) -> None:
    """transformers fills them in `initialize_weights`, which passes over the tensors that are marked as done."""
    for name, buffer in model.named_buffers():
        if buffer.numel() > MAX_BUFFER:
            raise CheckpointError(f"{where}: makes {name} of {buffer.numel()} elements, and the limit is {MAX_BUFFER}")
    for tensor in model.state_dict(keep_vars=True).values():
        _private.mark_initialized(tensor)
    for name, buffer in list(model.named_non_persistent_buffers()):
        owner, _, field = name.rpartition(".")
        setattr(model.get_submodule(owner), field, torch.empty(buffer.shape, dtype=buffer.dtype, device="cpu"))
    model.initialize_weights()
