"""The function that a config gives one layer's experts. Each key about it is obeyed, or is an error that names it."""

import re
from collections.abc import Iterator
from dataclasses import replace

from nibblemoe.checkpoint.errors import CheckpointError, blaming
from nibblemoe.checkpoint.models.families import Family
from nibblemoe.checkpoint.models.values import Settings, of_layer, word
from nibblemoe.formats.activation import ACTIVATIONS, SPELLINGS, Activation

_SITU_KEYS = "activation_situ_linear_beta", "activation_situ_beta"  # its limit and its alpha
_CAP_KEY = "activation_clamp_value"  # of squared ReLU
_ON_INPUT_KEYS = "moe_apply_router_weight_on_input", "apply_router_weight_on_input"
_GATED_SPELLINGS = {"swiglu": "silu", "swigluoai": "swiglu_oai", "swiglustep": "swiglu_step"}


def _any_word(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z\d])(?:{pattern})s?(?![a-z\d])", re.IGNORECASE)


# A key is told by its words.
_HOLDER = "expert|moe|mlp|ffn"
_ACTIVATION = "act|activation|nonlinearity"
_BOUND = "limit|clamp|clip|clipping|cap|softcap|softcapping"
_NAMED = _any_word(rf"\w*glu|situ|silu|swish|gelu|relu2?|{_ACTIVATION}")
_BOUNDS, _BOUNDED = _any_word(_BOUND), _any_word(rf"{_HOLDER}|gate|up|^(?:{_BOUND})")
_WEIGHTING = _any_word(r"(?:weight|score|prob)s?_(?:on|to|before)_(?:input|expert|down)")
_HOLDS = _any_word(_HOLDER)
_SHARED = _any_word("shared?|dense")
_ELSEWHERE = _any_word(
    "attn|attention|qk|qkv|kv|kda|gdn|mamba|ssm|conv|linear_silu|index|indexer|router|logit|embed|embedding|ple|engram|"
    "output_gate|classifier|pooler|vision|visual|vit|audio|mm|projector|adapter|mtp|draft|dspark|"
    "dropout|checkpoint|checkpointing|recompute|offload|offloading|fuse|fused|fusion|fp8|quant|scheme|dtype|bit"
)


def read_function(settings: Settings, family: Family, layer: int | None, where: str) -> Family:
    """`family` with the activation and the weighting that `settings` give this layer."""
    name, usual = _activation_name(settings, family, where), family.activation
    limit_key, alpha_key = family.limit_key, family.alpha_key
    if name == "situ" and usual.name != "situ":
        limit_key, alpha_key = _SITU_KEYS
        if settings.get(alpha_key) is None:
            raise CheckpointError(f"{where}: {family.activation_key} is 'situ', which needs {alpha_key}")
    elif name == "relu2" and not family.gated and settings.get(_CAP_KEY) is not None:
        name, alpha_key = "relu2_capped", _CAP_KEY
    elif limit_key not in settings and name != "situ" and not family.clamps_after:
        limit_key = "swiglu_limit"
    limit = of_layer(settings, limit_key, layer, where) if limit_key in settings else usual.limit
    if limit is None or limit == 0:
        if usual.limit is not None and (layer is not None or not isinstance(settings[limit_key], list)):
            # Engines disagree on whether this means no clamp or the usual one.
            raise CheckpointError(f"{where}: {limit_key} must be a positive number for this model_type, got {limit!r}")
        limit = None
    elif family.clamps_after and name != "situ":
        if name != "silu":
            raise CheckpointError(f"{where}: {limit_key} clamps after the activation, which must then be SiLU")
        name = "swiglu_step"
    keys = [limit_key, alpha_key] if ACTIVATIONS[name].takes_alpha else [limit_key]
    alpha = settings.get(alpha_key, usual.alpha) if alpha_key in keys else None
    with blaming(f"{where}: {' or '.join(keys)} is unusable", ValueError, OverflowError):
        activation = Activation.checked(name, limit, alpha, gated=family.gated)
    family = replace(family, activation=activation, weight_on_input=_weight_on_input(settings, family, where))
    others = {key: value for key, value in settings.items() if key not in (*keys, family.activation_key)}
    refuse_unheeded(others, family, where)
    return family


def refuse_unheeded(settings: Settings, family: Family, where: str) -> None:
    if found := unheeded(settings, family):
        raise CheckpointError(
            f"{where}: {found[0]} seems to change the experts' activation, limit or weighting, and is not a setting "
            "that is known for this model_type; if the model does not use it, take it out"
        )


def unheeded(settings: Settings, family: Family, *, shared: bool = False) -> list[str]:
    """As key=value, what speaks of the routed experts' function, or the `shared` ones', and differs from `family`."""
    return [f"{key}={value!r}" for key, value in about_function(settings, shared) if not _agrees(key, value, family)]


def about_function(settings: Settings, shared: bool = False) -> Iterator[tuple[str, object]]:
    """Looks into sections such as moe_config too."""
    for key, value in settings.items():
        if _WEIGHTING.search(key):
            yield key, value
        elif _ELSEWHERE.search(key) or (_SHARED.search(key) and not shared):
            continue
        elif _NAMED.search(key) or (_BOUNDS.search(key) and _BOUNDED.search(key)):
            yield key, value
        elif isinstance(value, dict) and _HOLDS.search(key):
            yield from about_function({f"{key}.{inner}": each for inner, each in value.items()}, shared)


def _agrees(key: str, value: object, family: Family) -> bool:
    activation, key = family.activation, key.rpartition(".")[2]
    curve = activation.curve
    stated = {"swiglu_limit": curve.limit or 0, "swiglu_alpha": curve.slope, "swiglu_beta": curve.up_offset}
    stated |= dict.fromkeys(_ON_INPUT_KEYS, family.weight_on_input)
    if value is None or key in stated:
        return value is None or value == stated[key]
    if isinstance(value, str):
        name = (SPELLINGS | _GATED_SPELLINGS).get(word(value), word(value))
        if "gate" in key and name in ("sigmoid", "softmax"):  # the router, by its other name
            return True
        # gpt-oss and others have hidden_act "silu" whatever they compute.
        return name == activation.name or (name == "silu" and (key == "hidden_act" or activation.name == "swiglu_step"))
    if value is True:
        return family.gated and key.endswith(("use_gated_activation", "use_swiglu"))
    return not any(value) if isinstance(value, list) else not value


def _activation_name(settings: Settings, family: Family, where: str) -> str:
    if (key := family.activation_key) is None or key not in settings:
        return family.activation.name
    if (name := SPELLINGS.get(word(settings[key]))) is None or (ACTIVATIONS[name].needs_gate and not family.gated):
        raise CheckpointError(
            f"{where}: {key} {settings[key]!r} is not an activation that the experts can compute "
            f"({', '.join(SPELLINGS)})"
        )
    return name


def _weight_on_input(settings: Settings, family: Family, where: str) -> bool:
    for key in _ON_INPUT_KEYS:
        if isinstance(value := settings.get(key), bool):
            return value
        if value is not None:
            raise CheckpointError(f"{where}: {key} must be true or false, got {value!r}")
    return family.weight_on_input
