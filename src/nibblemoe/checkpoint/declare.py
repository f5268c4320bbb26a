"""The settings by which an engine knows a weight-only checkpoint's dialect, and which of its modules are FP4."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Collection
from typing import Any

from nibblemoe.formats.spec import NVFP4, Format

_PRODUCER = "nibblemoe"
_ROUTED_EXPERTS = r"re:.*\.experts\.\d+\..*"


def modelopt_settings(
    format: Format, quantized: Collection[str], kept: Collection[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """config.json's quantization_config, and hf_quant_config.json. `kept` names the modules that are not FP4."""
    from nibblemoe import __version__

    algorithm, ignore = f"W4A16_{format.name.upper()}", wildcards(kept, quantized)
    producer = {"name": _PRODUCER, "version": __version__}
    weights = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": format.block}
    settings = {
        "config_groups": {"group_0": {"weights": weights, "targets": ["Linear"]}},
        "ignore": ignore,
        "quant_algo": algorithm,
        "group_size": format.block,
        "producer": producer,
        "quant_method": "modelopt",
    }
    quantization = {
        "quant_algo": algorithm,
        "kv_cache_quant_algo": None,
        "group_size": format.block,
        "exclude_modules": ignore,
    }
    return settings, {"producer": producer, "quantization": quantization}


def compressed_tensors_settings(format: Format, dense: Collection[str], kept: Collection[str]) -> dict[str, Any]:
    """config.json's quantization_config. `dense` names the FP4 modules other than the routed experts."""
    name = f"{format.name}-pack-quantized"
    weights = {
        "dynamic": False,
        "group_size": format.block,
        "num_bits": 4,
        "observer": "memoryless_minmax",
        "scale_dtype": "torch.float8_e4m3fn" if format is NVFP4 else "torch.uint8",
        "strategy": "tensor_group" if format is NVFP4 else "group",
        "symmetric": True,
        "type": "float",
    }
    group = {
        "format": name,
        "input_activations": None,
        "output_activations": None,
        "targets": ["Linear"] if dense else [_ROUTED_EXPERTS],
        "weights": weights,
    }
    return {
        "config_groups": {"group_0": group},
        "format": name,
        "ignore": sorted(kept),
        "kv_cache_scheme": None,
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
    }


def gpt_oss_settings() -> dict[str, Any]:
    """config.json's quantization_config, where only the routed experts can be FP4."""
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return {"modules_to_not_convert": kept, "quant_method": "mxfp4"}


def wildcards(kept: Collection[str], quantized: Collection[str]) -> list[str]:
    """Few shell-style patterns that match all of `kept` and none of `quantized`.

    A pattern for a whole block also covers the names under which an engine fuses that block's modules.
    """
    avoided = sorted(quantized)

    def is_clear(prefix: str) -> bool:
        at = bisect.bisect_left(avoided, prefix)
        return at == len(avoided) or not avoided[at].startswith(prefix)

    modules_under: dict[str, list[str]] = {}
    for module in kept:
        prefixes = itertools.accumulate(module.split("."), "{}.{}".format)
        modules_under.setdefault(next(filter(is_clear, prefixes), module), []).append(module)
    return sorted(f"{prefix}*" if modules[1:] else modules[0] for prefix, modules in modules_under.items())
