"""What config.json says about the routed experts."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from nibblemoe.checkpoint.errors import CheckpointError, listed
from nibblemoe.checkpoint.io import Folder
from nibblemoe.checkpoint.models.families import ARCHITECTURES, FAMILIES, Family
from nibblemoe.checkpoint.models.function import read_function, refuse_unheeded, unheeded
from nibblemoe.checkpoint.models.limits import check_limits
from nibblemoe.checkpoint.models.names import parse_name
from nibblemoe.checkpoint.models.nesting import layer_settings, nested, overridden, translated
from nibblemoe.checkpoint.models.quantization import read_quantization
from nibblemoe.checkpoint.models.values import Claim, Settings, size, word
from nibblemoe.checkpoint.schemes import Quantization

_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_SETTLED_BY_TENSORS = (*_COUNT_KEYS, "hidden_size", "intermediate_size", "moe_intermediate_size")
_TOP_K_KEYS = "num_experts_per_tok num_experts_per_token experts_per_token top_k_experts moe_top_k moe_topk moe_k"
_log = logging.getLogger("nibblemoe")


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
    family: Family  # with this layer's activation
    experts: Claim | None
    hidden: Claim | None
    inner: Claim | None
    quantization: Quantization
    top_k: Claim | None = None

    def for_text(self, names: list[str]) -> list[str]:
        """Those of a layer's expert tensors that text can reach."""
        if not self.family.image_experts or self.experts is None:
            return names
        return [name for name in names if (getattr(parse_name(name), "expert", None) or 0) < self.experts.value]


class ModelConfig:
    """The config: `top` is the file as it is, and `text` is its language model's part under transformers' keys."""

    # For a model_type that the table lacks: each layer's experts, or None if it knows no more. The transformers
    # integration, which this package cannot import, puts itself here.
    prober: ClassVar[Callable[[ModelConfig], dict[int | None, Probe] | None]] = lambda self: None

    def __init__(self, source: Folder, overrides: Mapping[str, object] | None = None):
        """`overrides` are a caller's changes to the file, which `text` includes."""
        self.overrides = dict(overrides or {})
        self.source, self.file = source, source.config_file
        self.where = source.where(self.file)
        if (top := source.read_json(self.file)) is None:
            raise CheckpointError(f"{self.where}: is missing; it says which function the experts compute")
        check_limits(top, self.where, but=_SETTLED_BY_TENSORS)
        *self._wrappers, text = nested(top, self.where)
        self.top, self.text = top, translated(text, self.where)
        if self.overrides:
            check_limits(self.overrides, self.where)
            self.text = overridden(self.text, self.overrides)
            self._wrappers = [{key: each[key] for key in each.keys() - self.overrides} for each in self._wrappers]
        self.model_type = _model_type([self.text, *reversed(self._wrappers)])
        self._warned: set[str] = set()

    @cached_property
    def quantization(self) -> Quantization:
        return read_quantization(self.source, self.top, self.text, self.where)

    @property
    def family(self) -> Family | None:
        """The table's entry, whatever else the config says."""
        return FAMILIES.get(self.model_type.removesuffix("_text"))

    def describe(self, probe: Probe | None = None, layer: int | None = None) -> ExpertsConfig:
        """One layer's experts, by the table of families or a `probe`. Without a `layer`, what all have in common."""
        where, settings = self.where, layer_settings(self.text, layer, self.where)
        if (usual := self.family) is None:
            probe = probe or self._probes.get(layer) or next(iter(self._probes.values()))
            family = probe.family  # which cannot show a weight that is applied outside the module
            refuse_unheeded({key: value for key, value in settings.items() if "_on_input" in key}, family, where)
        else:
            family = read_function(settings, usual, layer, where)
        for wrapper in self._wrappers:  # a bare activation there is a tower's
            own = {key: value for key, value in wrapper.items() if value != self.text.get(key) and "_act" not in key}
            refuse_unheeded(own, family, where)
        if probe is None:
            if family.image_experts:  # its lists are of text and images, and not of layers
                settings = {key: each[0] if type(each) is list and each else each for key, each in settings.items()}
            name, experts = self.model_type, _expert_count(settings, layer, where)
            hidden = size(settings, family.latent_key, layer, where) or size(settings, "hidden_size", layer, where)
            inner = size(settings, family.inner_key, layer, where)
        else:
            name, family = probe.name, probe.family if layer is None else self._reconciled(probe, family, settings)
            experts, hidden, inner = map(Claim, ("experts", "hidden size", "expert width"), probe.sizes)
        top_k = next(filter(None, (size(settings, key, layer, where) for key in _TOP_K_KEYS.split())), None)
        return ExpertsConfig(name, family, experts, hidden, inner, self.quantization, top_k)

    @cached_property
    def _probes(self) -> dict[int | None, Probe]:
        if not self.model_type:
            raise CheckpointError(f"{self.where}: has no model_type, so the experts' activation cannot be identified")
        if probes := self.prober():
            return probes
        raise CheckpointError(
            f"{self.where}: model_type {self.model_type!r} is not a known mixture-of-experts family, so its activation "
            "cannot be identified; install a transformers that has it, or build an Fp4Experts from its tensors"
        )

    def _reconciled(self, probe: Probe, ours: Family, settings: Settings) -> Family:
        """The config's word stands where transformers pays it no heed. Otherwise transformers knows best."""
        theirs = replace(probe.family, image_experts=ours.image_experts)
        if not (keys := [key for key, value in ours.function.items() if value != theirs.function[key]]):
            return theirs
        given, seen = (listed(f"{key}={each.function[key]}" for key in keys) for each in (ours, theirs))
        if unheeded(settings, theirs):
            theirs = replace(theirs, activation=ours.activation, weight_on_input=ours.weight_on_input)
            message = f"the experts have {given} as it says, though transformers' {probe.name} would have {seen}"
        else:
            message = f"load_model follows transformers' {probe.name}, which has {seen}; load_experts has {given}"
        if message not in self._warned:
            self._warned.add(message)
            _log.warning("%s: %s", self.where, message)
        return theirs


def _model_type(parts: list[Settings]) -> str:
    """That of the innermost part which has one."""
    name = next(filter(None, (word(part.get("model_type")) for part in parts)), "")
    if name not in FAMILIES and isinstance(classes := parts[0].get("architectures"), list):
        return next((same for known, same in ARCHITECTURES.items() if known in classes), name)
    return name


def _expert_count(settings: Settings, layer: int | None, where: str) -> Claim | None:
    claims = [claim for key in _COUNT_KEYS if (claim := size(settings, key, layer, where))]
    if len({claim.value for claim in claims}) > 1:
        raise CheckpointError(f"{where}: {' and '.join(map(str, claims))} disagree on the number of experts")
    return claims[0] if claims else None
