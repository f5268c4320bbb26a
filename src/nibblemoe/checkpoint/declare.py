"""The settings by which an engine knows a checkpoint's dialect, and which of its modules are quantised.

Each dialect's function takes the FP4 format, the `config_entry` of every quantised module, and the modules that are
not quantised. It returns config.json's quantization_config, and any files of the dialect's own.
"""

from __future__ import annotations

import bisect
import itertools
import re
from collections.abc import Collection, Mapping
from typing import Any

from nibblemoe.formats.spec import NVFP4, Format

Json = dict[str, Any]
Declaration = tuple[Json, dict[str, Json]]

QUANT_CONFIG = "hf_quant_config.json"
_PRODUCER = "nibblemoe"
_ROUTED_EXPERTS = r"re:.*\.experts\.\d+\..*"
_EMBEDDING = re.compile(r"(?:embed(?:dings?|_tokens\w*)?|wte)$")


def modelopt(format: Format, quantized: Mapping[str, Json], kept: Collection[str]) -> Declaration:
    """Unless all the modules have one FP4 entry, each is listed with its own."""
    from nibblemoe import __version__

    entry, ignore = next(iter(quantized.values()), {}), wildcards(kept, quantized)
    shared = {"producer": {"name": _PRODUCER, "version": __version__}, "quant_method": "modelopt"}
    if "group_size" not in entry or any(other != entry for other in quantized.values()):
        return {"ignore": ignore, "quant_algo": "MIXED_PRECISION", "quantized_layers": dict(quantized), **shared}, {}
    weights = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": entry["group_size"]}
    group = {"weights": weights, "targets": ["Linear"]}
    if entry["quant_algo"] == "NVFP4":
        group["input_activations"] = weights
    quantization = {
        "quant_algo": entry["quant_algo"],
        "kv_cache_quant_algo": None,
        "group_size": entry["group_size"],
        "exclude_modules": ignore,
    }
    settings = {"config_groups": {"group_0": group}, "ignore": ignore, **entry, **shared}
    return settings, {QUANT_CONFIG: {"producer": shared["producer"], "quantization": quantization}}


def compressed_tensors(format: Format, quantized: Mapping[str, Json], kept: Collection[str]) -> Declaration:
    """For weights alone, in one format."""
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
        "targets": [_ROUTED_EXPERTS] if all(module.endswith(".experts") for module in quantized) else ["Linear"],
        "weights": weights,
    }
    return {
        "config_groups": {"group_0": group},
        "format": name,
        "ignore": sorted(module for module in kept if not _EMBEDDING.search(module)),
        "kv_cache_scheme": None,
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
    }, {}


def gpt_oss(format: Format, quantized: Mapping[str, Json], kept: Collection[str]) -> Declaration:
    """It can declare only routed experts in one format. With anything else, ModelOpt's settings are used."""
    if not all(name.endswith(".experts") and entry["group_size"] == format.block for name, entry in quantized.items()):
        return modelopt(format, quantized, kept)
    others = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return {"modules_to_not_convert": others, "quant_method": "mxfp4"}, {}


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
