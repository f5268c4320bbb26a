"""What older releases of transformers get wrong without a word, put right. Each does nothing under a later one."""

from __future__ import annotations

from transformers import PreTrainedModel

from nibblemoe.checkpoint.errors import CheckpointError
from nibblemoe.checkpoint.models.values import Settings


def correct_settings(model_type: str, text: Settings) -> None:
    """Spell out, in the language model's part of a config, what 5.17 does not derive."""
    if model_type == "minimax_m2" and text.get("rotary_dim") is not None:
        text.setdefault("partial_rotary_factor", text["rotary_dim"] / text.get("head_dim", 128))
    elif model_type == "mimo_v2_flash":  # the window is so many tokens before the query, and the query
        if text.get("sliding_window_size") is not None:
            text["sliding_window"] = text["sliding_window_size"] + 1
        text.setdefault("sliding_window", 129)
    elif model_type.startswith("inkling") and text.get("dense_intermediate_size") and "intermediate_size" in text:
        text["moe_intermediate_size"] = text["intermediate_size"]


def correct_model(model: PreTrainedModel, where: str) -> None:
    config = model.config.get_text_config()
    for module in model.modules():
        name = type(module).__name__
        if name == "NemotronHMamba2Mixer":  # 5.17 bounds its step by time_step_min instead
            module.time_step_limit = config.time_step_limit
        elif name == "GraniteMoeHybridRMSNormGated" and config.mamba_n_groups > 1 and not hasattr(module, "group_size"):
            raise CheckpointError(f"{where}: this transformers' norms ignore mamba_n_groups; install a later one")
