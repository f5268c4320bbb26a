"""What config.json and hf_quant_config.json say about the encoding.

The tensors, not these files, decide how a layer is encoded, so ignore patterns and per-layer tables are not needed.
The quantisation settings are read only to refuse those under which the same tensors would mean something else.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from nibblemoe.checkpoint.declare import QUANT_CONFIG
from nibblemoe.checkpoint.io import CONFIG, Folder
from nibblemoe.checkpoint.models.values import section, word
from nibblemoe.checkpoint.schemes import MLX, MODELOPT, SCHEMES, Quantization

_BLOCK_KEYS = ("weight_block_size", "block_structure")
_ROTATION_KEYS = ("online_r1_rotation", "r4", "rotation_config", "spinquant_config")  # Quark's two, and AutoRound's
_OTHER_CODES = ("mx_int", "nvfp4_v2")  # AutoRound's integer codes, and its E5M3 scales


def read_quantization(source: Folder, top: dict[str, Any], text: dict[str, Any], where: str) -> Quantization:
    """`top` is the whole config, and `text` is its language model's part."""
    key = "quantization_config"
    settings = section(top, key, where) or section(text, key, where)
    method = word(settings.get("quant_method")).replace("_", "-")
    if not method and "group_size" in mlx_settings(top):
        return Quantization(MLX)
    if not method:
        return Quantization(None if source.read_json(QUANT_CONFIG) is None else MODELOPT)
    return Quantization(method, _refusal(method, settings, where), tuple(dict.fromkeys(_fp8_blocks(settings))))


def declares_fp4(source: Folder, top: dict[str, Any], text: dict[str, Any]) -> bool:
    """Whether the settings name an FP4 format for anything."""
    settings = [top.get("quantization_config"), text.get("quantization_config"), source.read_json(QUANT_CONFIG)]
    return any(isinstance(value, str) and "fp4" in word(value) for _, value in _at_any_depth(settings))


def mlx_settings(top: dict[str, Any]) -> dict[str, Any]:
    """MLX names no method. It has "bits" and "group_size", and an entry for each module that differs."""
    found = (top.get(key) for key in ("quantization", "quantization_config"))
    return next((each for each in found if isinstance(each, dict) and "bits" in each), {})


def is_read(method: object) -> bool:
    """Whether a config's quant_method is that of some scheme."""
    return (name := word(method).replace("_", "-")) in _methods() or name.startswith(MODELOPT)


def _methods() -> list[str]:
    return list(dict.fromkeys(scheme.method for scheme in SCHEMES if scheme.method))


def _refusal(method: str, settings: dict[str, Any], where: str) -> str | None:
    if not is_read(method):
        return f"{CONFIG} has quant_method {method!r}, whose layout is not one of {', '.join(_methods())}"
    groups = section(section(settings, "transform_config", where), "config_groups", where)
    for name in groups:
        steps = section(groups, name, where).get("apply")
        for step in steps if isinstance(steps, list) else ():
            # Transforms at other locations are already folded into the weights.
            if isinstance(step, dict) and word(step.get("location")) in ("input", "output"):
                return f"{CONFIG} has a transform_config whose group {name!r} rotates activations at run time"
    for key, value in _at_any_depth(settings):
        if key in _ROTATION_KEYS and value:
            return f"{CONFIG} has {key}, which asks for activations to be rotated at run time"
        if key == "data_type" and word(value).startswith(_OTHER_CODES):
            return f"{CONFIG} has data_type {value!r}, whose tensors look like FP4's and hold other numbers"
    return None


def _fp8_blocks(settings: object) -> Iterator[tuple[int, int]]:
    """Anything but two positive sizes is passed over, so only a layer that needs it is refused."""
    for key, value in _at_any_depth(settings):
        match value:
            case [int(rows), int(columns)] if key in _BLOCK_KEYS and rows > 0 and columns > 0:
                yield rows, columns


def _at_any_depth(settings: object) -> Iterator[tuple[str, object]]:
    pending = [settings]
    for value in pending:
        if isinstance(value, dict):
            yield from value.items()
            pending += value.values()
        elif isinstance(value, list):
            pending += value
