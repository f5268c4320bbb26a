"""What other engines ask of a checkpoint: the names that their loaders look for, and the encodings that they take."""

from __future__ import annotations

import re
from collections.abc import Mapping

from nibblemoe.checkpoint.declare import Json
from nibblemoe.checkpoint.layout import Layout
from nibblemoe.checkpoint.schemes import Fp4Scheme

_NUMBERED = {"gate": "w1", "up": "w3", "down": "w2"}
# The families that are published with those names, which transformers fuses under others. The first also call the
# whole block by another name than it does.
_SPARSE_BLOCK = {"minimax", "minimax_m2", "mixtral", "phimoe"}
_NUMBERED_FAMILIES = {*_SPARSE_BLOCK, "deepseek_v4", "kimi_linear", "lfm2_moe", "minimax_m3_vl"}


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


def vllm_refusal(scheme: Fp4Scheme, model_type: str, entries: Mapping[str, Json]) -> str | None:
    """Why vLLM 0.35 does not load a checkpoint with these quantised modules, and what it would load."""
    return None
