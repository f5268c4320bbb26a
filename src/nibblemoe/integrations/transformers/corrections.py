"""What older releases of transformers get wrong without a word, put right or refused. A later one is left as it is."""

from __future__ import annotations

import inspect

import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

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


def correct_model(model: PreTrainedModel, where: str) -> None:
    config = model.config.get_text_config()
    for module in model.modules():
        if type(module).__name__ == "NemotronHMamba2Mixer":  # 5.17 bounds its step by time_step_min instead
            module.time_step_limit = config.time_step_limit
        elif fault := _fault(module, config):
            raise CheckpointError(
                f"{where}: transformers {transformers.__version__} gives wrong results for this {config.model_type}, "
                f"since it {fault}; install a later release"
            )


def _fault(module: nn.Module, config: PreTrainedConfig) -> str | None:
    """Told by the code, and not by the version."""
    match type(module).__name__:
        case "GraniteMoeHybridRMSNormGated" if config.mamba_n_groups > 1 and not hasattr(module, "group_size"):
            return "ignores mamba_n_groups in a norm"
        case "HYV4Attention" if not hasattr(inspect.getmodule(module), "apply_rotary_pos_emb_interleave"):
            return "rotates halves of a head, and not pairs"
        case "InklingModel" if hasattr(module.language_model, "embed_norm"):
            return "normalises the embeddings twice"
    return None
