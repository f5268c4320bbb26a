"""What config.json and hf_quant_config.json say about the routed experts.

The tensors, not these files, decide how a layer is encoded, so ignore patterns and per-layer tables are not needed.
The quantisation settings are read only to refuse those under which the same tensors would mean something else.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nibblemoe.checkpoint.errors import CheckpointError
from nibblemoe.checkpoint.io.source import CONFIG, Folder
from nibblemoe.checkpoint.models.families import ACTIVATION_NAMES, FAMILIES, Family
from nibblemoe.formats.activation import Activation

QUANT_CONFIG = "hf_quant_config.json"
_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_BLOCK_KEYS = ("weight_block_size", "block_structure")
_METHODS = ("modelopt", "compressed-tensors", "mxfp4", "fp8")


@dataclass(frozen=True)
class Claim:
    """A size according to the config, not yet checked against the tensors."""

    key: str
    value: int

    def __str__(self) -> str:
        return f"{self.key}={self.value}"


@dataclass(frozen=True)
class ModelConfig:
    model_type: str
    family: Family
    activation: Activation
    experts: Claim | None
    hidden: Claim | None
    inner: Claim | None
    method: str | None  # the quantisation method declared
    refusal: str | None  # why its quantised tensors cannot be taken at face value
    layers: int = 0  # dense ones included; 0 if the config does not say


@dataclass(frozen=True)
class Quantization:
    method: str | None  # as declared
    refusal: str | None  # why its tensors cannot be taken at face value
    blocks: tuple[tuple[int, int], ...] = ()  # the rows and columns declared to share one FP8 scale


def read_config(source: Folder) -> ModelConfig:
    where, (top, text) = source.where(CONFIG), _read_sections(source)
    model_type = _word(text.get("model_type") or top.get("model_type"))
    family = FAMILIES.get(model_type.removesuffix("_text"))
    if not model_type:
        raise CheckpointError(f"{where}: has no model_type, so the experts' activation cannot be identified")
    if family is None:
        raise CheckpointError(
            f"{where}: model_type {model_type!r} is not a known mixture-of-experts family, so its activation cannot "
            "be identified; build an Fp4Experts from its tensors instead"
        )
    quantization = read_quantization(source)
    return ModelConfig(
        model_type=model_type,
        family=family,
        activation=_activation(text, family, where),
        experts=_expert_count(text, where),
        hidden=_size(text, family.latent_key, where) or _size(text, "hidden_size", where),
        inner=_size(text, family.inner_key, where),
        method=quantization.method,
        refusal=quantization.refusal,
        layers=layers if type(layers := text.get("num_hidden_layers")) is int else 0,
    )


def read_quantization(source: Folder) -> Quantization:
    where, (top, text) = source.where(CONFIG), _read_sections(source)
    settings = _section(top, "quantization_config", where) or _section(text, "quantization_config", where)
    method = _word(settings.get("quant_method")).replace("_", "-")
    if not method:
        return Quantization(None if source.read_json(QUANT_CONFIG) is None else "modelopt", None)
    return Quantization(method, _refusal(method, settings, where), tuple(dict.fromkeys(_fp8_blocks(settings))))


def _read_sections(source: Folder) -> tuple[dict[str, Any], dict[str, Any]]:
    """The whole config, and that of its language model."""
    where, top = source.where(CONFIG), source.read_json(CONFIG)
    if top is None:
        raise CheckpointError(f"{where}: is missing; it says which function the experts compute")
    return top, _section(_section(top, "thinker_config", where) or top, "text_config", where) or top


def _word(value: object) -> str:
    return "" if value is None else str(value).strip().lower()


def _section(config: dict[str, Any], key: str, where: str) -> dict[str, Any]:
    section = config.get(key) or {}
    if not isinstance(section, dict):
        raise CheckpointError(f"{where}: {key} must be a JSON object, got {section!r}")
    return section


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
    name = family.activation
    if family.activation_key is not None and family.activation_key in config:
        word = config[family.activation_key]
        if _word(word) not in ACTIVATION_NAMES:
            raise CheckpointError(
                f"{where}: {family.activation_key} {word!r} is not an activation that the experts can compute "
                f"({', '.join(ACTIVATION_NAMES)})"
            )
        name = ACTIVATION_NAMES[_word(word)]
    limit = config.get("swiglu_limit", family.limit)
    if family.limit is None:
        limit = limit or None
    elif not limit:  # engines disagree on whether this means no clamp or the usual one
        raise CheckpointError(f"{where}: swiglu_limit must be a positive number for this model_type, got {limit!r}")
    alpha = config.get("swiglu_alpha") if name == "swiglu_oai" else None
    try:
        return Activation.checked(name, limit, alpha, gated=family.gated)
    except ValueError as error:
        raise CheckpointError(f"{where}: swiglu_limit or swiglu_alpha is unusable: {error}") from error


def _refusal(method: str, settings: dict[str, Any], where: str) -> str | None:
    if method not in _METHODS and not method.startswith("modelopt"):
        return f"{CONFIG} has quant_method {method!r}, whose layout is not one of {', '.join(_METHODS)}"
    groups = _section(_section(settings, "transform_config", where), "config_groups", where)
    for name in groups:
        steps = _section(groups, name, where).get("apply")
        for step in steps if isinstance(steps, list) else ():
            # Transforms at other locations are already folded into the weights.
            if isinstance(step, dict) and _word(step.get("location")) in ("input", "output"):
                return f"{CONFIG} has a transform_config whose group {name!r} rotates activations at run time"
    return None


def _fp8_blocks(settings: object) -> Iterator[tuple[int, int]]:
    """At any depth. Anything but two positive sizes is passed over, so only a layer that needs it is refused."""
    for key, value in settings.items() if isinstance(settings, dict) else ():
        match value:
            case [int(rows), int(columns)] if key in _BLOCK_KEYS and rows > 0 and columns > 0:
                yield rows, columns
        yield from _fp8_blocks(value)
