"""What config.json says about the routed experts."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from nibblemoe.checkpoint.errors import CheckpointError, blaming, listed
from nibblemoe.checkpoint.io import CONFIG, Folder
from nibblemoe.checkpoint.models.families import FAMILIES, Family
from nibblemoe.checkpoint.models.quantization import read_quantization
from nibblemoe.checkpoint.models.values import section, word
from nibblemoe.checkpoint.schemes import Quantization
from nibblemoe.formats.activation import SPELLINGS, Activation

_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_TOP_K_KEYS = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "top_k_experts",
    "moe_top_k",
    "moe_topk",
    "moe_k",
)
_log = logging.getLogger("nibblemoe")


@dataclass(frozen=True)
class Claim:
    """A size according to the config, not yet checked against the tensors."""

    key: str
    value: int

    def __str__(self) -> str:
        return f"{self.key}={self.value}"


@dataclass(frozen=True)
class Probe:
    """What a model's own experts module was seen to compute."""

    name: str
    family: Family
    sizes: tuple[int, ...]  # E, H and I


@dataclass(frozen=True)
class ExpertsConfig:
    """What a layer's tensors are checked against."""

    name: str  # the model_type, or the module's class
    family: Family  # with this model's activation
    experts: Claim | None
    hidden: Claim | None
    inner: Claim | None
    quantization: Quantization
    top_k: Claim | None = None


class ModelConfig:
    """config.json: `top` is all of it, and `text` is its language model's part."""

    def __init__(self, source: Folder):
        self.source, self.where = source, source.where(CONFIG)
        if (top := source.read_json(CONFIG)) is None:
            raise CheckpointError(f"{self.where}: is missing; it says which function the experts compute")
        self.top = top
        self.text = section(section(top, "thinker_config", self.where) or top, "text_config", self.where) or top
        self.model_type = word(self.text.get("model_type") or top.get("model_type"))
        self._compared: set[Probe] = set()

    @cached_property
    def quantization(self) -> Quantization:
        return read_quantization(self.source, self.top, self.text, self.where)

    def describe(self, probe: Probe | None = None, layer: int | None = None) -> ExpertsConfig:
        """The experts by the table of families, or else by a `probe`, with a warning where the table disagrees.

        Without a `layer`, only what all the layers have in common.
        """
        if probe is None:
            name, family, text, where = self.model_type, self._family(), self.text, self.where
            experts, inner = _expert_count(text, where), _size(text, family.inner_key, where)
            hidden = _size(text, family.latent_key, where) or _size(text, "hidden_size", where)
        else:
            name, family = probe.name, probe.family
            experts, hidden, inner = map(Claim, ("experts", "hidden size", "expert width"), probe.sizes)
            if probe not in self._compared:
                self._compared.add(probe)
                self._compare(probe)
        top_k = next((Claim(key, self.text[key]) for key in _TOP_K_KEYS if type(self.text.get(key)) is int), None)
        return ExpertsConfig(name, family, experts, hidden, inner, self.quantization, top_k)

    def _family(self) -> Family:
        if not self.model_type:
            raise CheckpointError(f"{self.where}: has no model_type, so the experts' activation cannot be identified")
        if (family := FAMILIES.get(self.model_type.removesuffix("_text"))) is None:
            raise CheckpointError(
                f"{self.where}: model_type {self.model_type!r} is not a known mixture-of-experts family, so its "
                "activation cannot be identified; build an Fp4Experts from its tensors instead"
            )
        return replace(family, activation=_activation(self.text, family, self.where))

    def _compare(self, probe: Probe) -> None:
        try:
            ours, theirs = ({"gated": each.gated, **each.function} for each in (self._family(), probe.family))
        except CheckpointError:  # `load_experts` refuses this config, and so gives no other result
            return
        if keys := [key for key in ours if ours[key] != theirs[key]]:
            _log.warning(
                "%s: load_model follows transformers' %s, which has %s; load_experts reads this config as %s, and so "
                "gives other results",
                self.where,
                probe.name,
                *(listed(f"{key}={function[key]}" for key in keys) for function in (theirs, ours)),
            )


def _size(config: dict[str, Any], key: str | None, where: str) -> Claim | None:
    if key is None or (value := config.get(key)) is None:
        return None
    if type(value) not in (int, float) or not value > 0 or value % 1 != 0:
        raise CheckpointError(f"{where}: {key} must be a positive whole number, got {value!r}")
    return Claim(key, int(value))


def _expert_count(config: dict[str, Any], where: str) -> Claim | None:
    claims = [claim for key in _COUNT_KEYS if (claim := _size(config, key, where))]
    if len({claim.value for claim in claims}) > 1:
        raise CheckpointError(f"{where}: {' and '.join(map(str, claims))} disagree on the number of experts")
    return claims[0] if claims else None


def _activation(config: dict[str, Any], family: Family, where: str) -> Activation:
    name = family.activation.name
    if family.activation_key is not None and family.activation_key in config:
        given = config[family.activation_key]
        if word(given) not in SPELLINGS:
            raise CheckpointError(
                f"{where}: {family.activation_key} {given!r} is not an activation that the experts can compute "
                f"({', '.join(SPELLINGS)})"
            )
        name = SPELLINGS[word(given)]
    limit = config.get("swiglu_limit", family.activation.limit)
    if family.activation.limit is None:
        limit = limit or None
    elif not limit:  # engines disagree on whether this means no clamp or the usual one
        raise CheckpointError(f"{where}: swiglu_limit must be a positive number for this model_type, got {limit!r}")
    alpha = config.get("swiglu_alpha") if name == "swiglu_oai" else None
    with blaming(f"{where}: swiglu_limit or swiglu_alpha is unusable", ValueError):
        return Activation.checked(name, limit, alpha, gated=family.gated)
