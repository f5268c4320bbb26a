"""The model's name for a tensor in the files, and the reason to skip one that has none."""

from __future__ import annotations

import re
from copy import deepcopy
from functools import cached_property

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    WeightTransform,
    rename_source_key,
)

from nibblemoe.integrations.transformers import _private
from nibblemoe.integrations.transformers.experts import layer_index
from nibblemoe.integrations.transformers.skeleton import Skipped

DRAFT, TOWER, CACHE_SCALE, UNUSED = "draft layer", "not for text", "KV-cache scale", "unused by transformers"
_ROOT = r"(?:(?:model|language_model|thinker)\.)*"
_TOWERS = r"visual|(?:vision|audio|sound|video|image)\w*|mlp1|embed_(?:vision|audio)|\w*projector|talker|code2wav"
_REASONS = {
    DRAFT: re.compile(rf"{_ROOT}mtp(?:_\w+)?\..*"),
    TOWER: re.compile(rf"{_ROOT}(?:{_TOWERS})(?:\..*)?"),
    CACHE_SCALE: re.compile(
        r".*\.(?:(?:[qkv]|kv|prob)_(?:scale|zero_point)|([kv])_proj\.(?:\1_bias|output_scale)|[qkv]_bmm_quantizer\..*)"
    ),
    UNUSED: re.compile(r".*rotary_emb\.inv_freq"),
}


class Namer:
    """Renames as `from_pretrained` would. `wanted` holds the model's tensors that are to be filled."""

    def __init__(self, model: PreTrainedModel, wanted: dict[str, torch.Tensor]):
        self.wanted, self._model, self._transforms = wanted, model, get_model_conversion_mapping(model)
        self._renamings = [transform for transform in self._transforms if isinstance(transform, WeightRenaming)]
        self._converters = [transform for transform in self._transforms if isinstance(transform, WeightConverter)]
        self._towers = tuple(f"{path}." for path, module in model.named_modules() if isinstance(module, Skipped))

    def __call__(self, key: str) -> tuple[str, str | None]:
        """The name, and the pattern of the converter that takes the tensor, if one does."""
        inner = key.removeprefix("thinker.")
        alone = re.sub(r"^(model\.)?language_model\.", r"\1", inner)  # as if the language model had a file of its own
        attempts = [
            rename_source_key(name, *transforms, self._model.base_model_prefix, self.wanted)
            for name in dict.fromkeys([key, inner, alone])
            for transforms in ((self._renamings, self._converters), ([], []))
        ]
        return next((attempt for attempt in attempts if attempt[0] in self.wanted), attempts[0])

    def converter(self, pattern: str) -> WeightConverter:
        return deepcopy(next(converter for converter in self._converters if pattern in converter.source_patterns))

    def used_transforms(self) -> list[WeightTransform]:
        """Those to undo on saving. A language model that was taken out of its wrapper is saved without it."""
        return [each for each in self._transforms if each.was_used() and not isinstance(each, PrefixChange)]

    @cached_property
    def _scout(self) -> Namer:
        """Has transforms of its own, so that a skipped tensor marks none of ours as used."""
        return Namer(self._model, self.wanted)

    def reason_to_skip(self, key: str) -> str | None:
        """None for a tensor that the model takes, and for one that is unknown."""
        if (name := self._scout(key)[0]) in self.wanted:
            return None
        if name.startswith(self._towers):
            return TOWER
        if reason := next((reason for reason, pattern in _REASONS.items() if pattern.fullmatch(key)), None):
            return reason
        if (index := layer_index(name)) is not None and index >= self._model.config.get_text_config().num_hidden_layers:
            return DRAFT
        ignored = _private.ignored_tensors(self._model) or ()
        return UNUSED if any(re.search(pattern, name) for pattern in ignored) else None
