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
# ModelOpt's words for FP8 with one scale and an input scale, or with a scale for each row, block or 32 weights.
FP8_STATIC, FP8_ROWS, FP8_BLOCKS, MXFP8 = "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8"
FP8_BLOCK = (128, 128)  # the only one that engines take
_PRODUCER = "nibblemoe"
_ROUTED_EXPERTS = r"re:.*\.experts\.\d+\..*"
_EMBEDDING = re.compile(r"(?:embed(?:dings?|_tokens\w*)?|wte)$")


def is_fp8(entry: Json) -> bool:
    return "FP8" in entry["quant_algo"]


def modelopt(format: Format, quantized: Mapping[str, Json], kept: Collection[str]) -> Declaration:
    """Unless all the modules have one FP4 entry, each is listed with its own."""
    from nibblemoe import __version__

    entry, ignore = next(iter(quantized.values()), {"quant_algo": FP8_STATIC}), wildcards(kept, quantized)
    shared = {"producer": {"name": _PRODUCER, "version": __version__}, "quant_method": "modelopt"}
    if is_fp8(entry) or any(other != entry for other in quantized.values()):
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
    """For FP4 in one format. Each kind of FP8 has a group, which comes first and so prevails."""
    fp4, groups = [module for module, entry in quantized.items() if not is_fp8(entry)], dict[str, Json]()
    for module, entry in quantized.items():
        if is_fp8(entry):
            groups.setdefault(str(entry), _fp8_group(entry))["targets"].append(module)
    dense = [module for module in fp4 if not module.endswith(".experts")]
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
    calibrated = any(entry["quant_algo"] == "NVFP4" for entry in quantized.values())
    group = {
        "format": name,
        "input_activations": weights | {"dynamic": "local", "observer": "static_minmax"} if calibrated else None,
        "output_activations": None,
        "targets": ["Linear"] if dense and not groups else [_ROUTED_EXPERTS, *dense],
        "weights": weights,
    }
    return {
        "config_groups": {f"group_{number}": each for number, each in enumerate([*groups.values(), group])},
        "format": "mixed-precision" if groups else name,
        "ignore": sorted(module for module in kept if not _EMBEDDING.search(module)),
        "kv_cache_scheme": None,
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
    }, {}


def _fp8_group(entry: Json) -> Json:
    """compressed-tensors' group for one of ModelOpt's entries, as yet without targets."""
    block, kind = entry.get("block_structure", FP8_BLOCK), entry["quant_algo"]
    mx = {"strategy": "group", "group_size": entry.get("group_size"), "scale_dtype": "torch.uint8"}
    forms: dict[str, tuple[Json, Json]] = {
        FP8_STATIC: ({"strategy": "tensor"}, {"strategy": "tensor", "dynamic": False}),
        FP8_ROWS: ({"strategy": "channel"}, {"strategy": "token"}),
        FP8_BLOCKS: ({"strategy": "block", "block_structure": block}, {"strategy": "group", "group_size": block[1]}),
        MXFP8: (mx, mx),
    }
    (weights, inputs), shared = forms[kind], {"num_bits": 8, "symmetric": True, "type": "float"}
    return {
        "format": "mxfp8-quantized" if kind == MXFP8 else "float-quantized",
        "input_activations": {"dynamic": True, **shared, **inputs},
        "output_activations": None,
        "targets": [],
        "weights": {"dynamic": False, **shared, **weights},
    }


def gpt_oss(format: Format, quantized: Mapping[str, Json], kept: Collection[str]) -> Declaration:
    """It can declare only routed experts in one format. With anything else, ModelOpt's settings are used."""
    if any(
        is_fp8(each) or each["group_size"] != format.block or not name.endswith(".experts")
        for name, each in quantized.items()
    ):
        return modelopt(format, quantized, kept)
    others = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    others += [module for module in kept if module.endswith(".experts")]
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
