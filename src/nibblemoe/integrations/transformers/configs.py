"""A checkpoint's configs as transformers' own objects, made from our reading of the files."""

from __future__ import annotations

import dataclasses
from typing import NoReturn

import transformers
from transformers import GenerationConfig, PreTrainedConfig

from nibblemoe.checkpoint.errors import CheckpointError, UnknownModelError, blaming
from nibblemoe.checkpoint.models.config import ModelConfig
from nibblemoe.checkpoint.models.families import FAMILIES, Family
from nibblemoe.checkpoint.models.limits import check_limits
from nibblemoe.checkpoint.models.nesting import nested
from nibblemoe.checkpoint.models.values import Settings
from nibblemoe.integrations.transformers import _private
from nibblemoe.integrations.transformers.corrections import correct_settings
from nibblemoe.integrations.transformers.overrides import apply_overrides

_GENERATION_CONFIG = "generation_config.json"
_FLAGS = "return_dict", "output_hidden_states", "output_attentions"  # which transformers leaves unchecked


def is_known(stored: ModelConfig) -> bool:
    return any(_known_type(part) for part in nested(stored.top, stored.where))


def read_config(stored: ModelConfig) -> PreTrainedConfig:
    """Of a multimodal model that transformers lacks, the language model's config alone."""
    where = stored.where
    check_limits(stored.top, where)
    parts = nested(_private.decode_floats(stored.top), where)
    fields = next(filter(_known_type, parts), None)
    if fields is None:
        _refuse_unknown(stored)
    for key, value in (item for part in parts for item in part.items() if item[0] in _FLAGS):
        if not isinstance(value, bool | None):
            raise CheckpointError(f"{where}: {key} must be true or false, got {value!r}")
    with blaming(f"{where}: transformers refuses it", Exception):  # its validators' errors share no narrower base
        correct_settings(stored.model_type, parts[-1])
        config = transformers.CONFIG_MAPPING[known := _known_type(fields)].from_dict(fields | {"model_type": known})
        config = getattr(config, "thinker_config", config)
        for part in config, config.get_text_config():
            for key in "quantization_config", "quantization", "auto_map":
                vars(part).pop(key, None)
    apply_overrides(config, stored.overrides)
    return config


def unread_settings(config: PreTrainedConfig) -> Settings:
    """Those that a config only carries along, since its class does not declare them."""
    declared = {field.name for field in dataclasses.fields(config)} | {*config.attribute_map.values()}
    return {key: value for key, value in vars(config).items() if key not in declared and not key.startswith("_")}


def read_generation_config(stored: ModelConfig, implied: GenerationConfig) -> GenerationConfig:
    """The checkpoint's own, or else the one that its config implies."""
    config, where = implied, stored.where
    if (fields := stored.source.read_json(_GENERATION_CONFIG)) is not None:
        where = stored.source.where(_GENERATION_CONFIG)
        check_limits(fields, where)
        with blaming(where, Exception):
            config = GenerationConfig.from_dict(fields)
            _private.mark_unmodified(config)
    for key in stored.overrides.keys() & vars(config).keys():
        setattr(config, key, stored.overrides[key])
    for key in "bos_token_id", "eos_token_id", "pad_token_id":
        value = getattr(config, key)
        if value is not None and not all(type(each) is int for each in (value if type(value) is list else [value])):
            raise CheckpointError(f"{where}: {key} must be a whole number or a list of them, got {value!r}")
    return config


def _known_type(fields: Settings) -> str:
    """transformers' model_type for this part of a config, if it has one."""
    name = str(fields.get("model_type"))
    name = FAMILIES.get(name, Family()).runs_as or name
    return name if name in transformers.CONFIG_MAPPING else ""


def _refuse_unknown(stored: ModelConfig) -> NoReturn:
    if stored.family and "model_type" not in stored.top:
        cause = "is in its maker's own form, and transformers needs the config.json of a converted checkpoint"
    else:
        cause = f"model_type {stored.top.get('model_type')!r} is not known to transformers {transformers.__version__}"
    rest = "only load_experts can read it" if stored.family else "the model and its activation cannot be identified"
    raise UnknownModelError(f"{stored.where}: {cause}, so {rest}")
