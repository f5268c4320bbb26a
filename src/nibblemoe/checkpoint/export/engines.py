"""What other engines ask of a checkpoint: the names that their loaders look for, and the encodings that they take."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from nibblemoe.checkpoint.declare import FP8_BLOCK, FP8_ROWS, Declaration, Json
from nibblemoe.checkpoint.layout import Layout
from nibblemoe.checkpoint.schemes import MODELOPT, Fp4Scheme

_NUMBERED = {"gate": "w1", "up": "w3", "down": "w2"}
# The families that are published with those names, which transformers fuses under others. The first also call the
# whole block by another name than it does.
_SPARSE_BLOCK = {"minimax", "minimax_m2", "mixtral", "phimoe"}
_NUMBERED_FAMILIES = {*_SPARSE_BLOCK, "deepseek_v4", "kimi_linear", "lfm2_moe", "minimax_m3_vl"}
_REFUSED = "vLLM 0.35 does not load {}, though nibblemoe does. For vLLM, run `nibblemoe quantize` with {}"


def projection_names(layout: Layout, model_type: str) -> dict[str, str]:
    """For writing experts apart: the source's names if it has them apart, and else those of the family."""
    numbered = layout.fused and model_type.removesuffix("_text") in _NUMBERED_FAMILIES
    return _NUMBERED if numbered else layout.spellings


def renames_block(layout: Layout, model_type: str) -> bool:
    """Whether the layer's tensors need `as_published`."""
    return layout.fused and model_type in _SPARSE_BLOCK


def as_published(name: str) -> str:
    """A tensor or module of a Mixtral-like layer, from transformers' name for it."""
    name = re.sub(r"(\.layers\.\d+)\.mlp\.", r"\1.block_sparse_moe.", name)
    return re.sub(r"\.block_sparse_moe\.router(?=\.weight$|$)", ".block_sparse_moe.gate", name)


def declaration(scheme: Fp4Scheme, model_type: str, entries: Mapping[str, Json], kept: Collection[str]) -> Declaration:
    """vLLM looks MiniMax-M2's experts up under another name than their tensors have, so a list of modules has both."""
    if model_type == "minimax_m2":
        entries = {**entries, **{_under_mlp(name): entry for name, entry in entries.items()}}
        kept = {*kept, *map(_under_mlp, kept)}
    return scheme.declare(entries, kept)


def _under_mlp(module: str) -> str:
    return module.replace(".block_sparse_moe.experts", ".mlp.experts")


def vllm_refusal(settings: Json, model_type: str, fused: bool) -> str | None:
    """A warning if vLLM would not load a checkpoint with this `quantization_config`. `model_type` is the outermost."""
    method, layers = settings["quant_method"], settings.get("quantized_layers", {"": settings})
    blocks = {tuple(entry.get("block_structure", FP8_BLOCK)) for entry in layers.values()} - {FP8_BLOCK}
    routed = {entry["quant_algo"] for name, entry in layers.items() if name.endswith(".experts")}
    if model_type == "gpt_oss" and method != "mxfp4":
        return _REFUSED.format("gpt-oss in any layout but its own", "`--format mxfp4` alone")
    if any(module.endswith(".experts") for module in settings.get("modules_to_not_convert", ())):
        return _REFUSED.format("gpt-oss with unquantised experts", "`--format mxfp4` alone")
    if method != MODELOPT:
        what = None
    elif any("MXFP4" in entry["quant_algo"] for entry in layers.values()):
        what = "MXFP4"
    elif model_type == "llama4_text" and fused:
        what = "a text-only Llama-4"
    elif blocks:
        what = "FP8 in blocks of {} x {}".format(*min(blocks))
    else:
        what = "FP8 experts with a scale for each row" if FP8_ROWS in routed else None
    return what and _REFUSED.format(f"{what} in ModelOpt's dialect", "`--dialect compressed-tensors`")
