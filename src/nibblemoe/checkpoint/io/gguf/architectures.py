"""What each of llama.cpp's architectures is in transformers: its model_type, and its names for settings and tensors."""

from dataclasses import dataclass, field, replace
from typing import Any

SOFTMAX, SIGMOID, SOFTMAX_OF_CHOSEN = 1, 2, 3  # values of expert_gating_func

_MODEL = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


@dataclass(frozen=True)
class Architecture:
    """Keys of the metadata are given without the architecture's name."""

    model_type: str
    count_key: str = "num_local_experts"  # the config's name for E
    inner_key: str = "intermediate_size"  # and for I
    # Key: the config's name for it, and llama.cpp's value where a file has none, or else the type that it must have.
    settings: dict[str, tuple[str, Any]] = field(default_factory=dict)
    assumed: dict[str, Any] = field(default_factory=dict)  # keys that transformers' model has only one value for
    switches: dict[str, str] = field(default_factory=dict)  # the config's, each on where layer 0 has this tensor
    tensors: dict[str, str] = field(default_factory=dict)  # of a layer. Two with one name are stacked, gate first.
    experts: str = "mlp.experts"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    paired_rotary: bool = False  # rows of Q and K that rotate together are neighbours, not half a head apart
    partial_rotary: bool = False
    yarn_truncates: bool = True

    def name(self, layer: int | None, module: str, part: str) -> str | None:
        """Of `blk.<layer>.<module>.<part>`, if it has a place."""
        names, prefix = (_MODEL, "") if layer is None else (_LAYER | self.tensors, f"model.layers.{layer}.")
        if whole := names.get(f"{module}.{part}"):
            return prefix + whole
        return f"{prefix}{names[module]}.{part}" if module in names else None


def _shared(module: str) -> dict[str, str]:
    return {f"ffn_{role}_shexp": f"{module}.{role}_proj" for role in ("gate", "up", "down")}


_BIAS = {"attention_bias": "attn_q.bias"}
_SHARED_WIDTH = "expert_shared_feed_forward_length"
_QWEN3 = Architecture(
    "qwen3_moe", "num_experts", "moe_intermediate_size", {"expert_weights_norm": ("norm_topk_prob", True)}, {}, _BIAS
)
_UNNORMALISED = {"expert_weights_norm": ("norm_topk_prob", False)}
_MIXTRAL = Architecture(
    "mixtral",
    tensors={"ffn_gate_inp": "block_sparse_moe.gate"},
    experts="block_sparse_moe.experts",
    projections=("w1", "w3", "w2"),
    paired_rotary=True,
)
_GRANITE = Architecture(
    "granitemoe",
    settings={
        "attention.scale": ("attention_multiplier", 0.0),
        "embedding_scale": ("embedding_multiplier", 1.0),
        "residual_scale": ("residual_multiplier", 1.0),
        "logit_scale": ("logits_scaling", float),
    },
    assumed={"rope.scaling.finetuned": True},  # Granite's switch for RoPE itself
    switches=_BIAS,
    tensors={"ffn_gate_inp": "block_sparse_moe.router.layer"},
    experts="block_sparse_moe.experts",
    paired_rotary=True,
)
_GRANITE_SHARED = replace(
    _GRANITE,
    model_type="granitemoeshared",
    settings=_GRANITE.settings | {_SHARED_WIDTH: ("shared_intermediate_size", int)},
    tensors=_GRANITE.tensors
    | {f"ffn_{role}_shexp": "shared_mlp.input_linear" for role in ("gate", "up")}
    | {"ffn_down_shexp": "shared_mlp.output_linear"},
)
ARCHITECTURES = {
    "glm4moe": Architecture(
        "glm4_moe",
        "n_routed_experts",
        "moe_intermediate_size",
        settings=_UNNORMALISED
        | {
            "expert_shared_count": ("n_shared_experts", int),
            "leading_dense_block_count": ("first_k_dense_replace", 0),
            "expert_weights_scale": ("routed_scaling_factor", 1.0),
            "expert_group_count": ("n_group", 1),
            "expert_group_used_count": ("topk_group", 1),
        },
        assumed={"expert_gating_func": SIGMOID},
        switches=_BIAS | {"use_qk_norm": "attn_q_norm.weight"},
        tensors=_shared("mlp.shared_experts") | {"exp_probs_b.bias": "mlp.gate.e_score_correction_bias"},
        partial_rotary=True,
    ),
    "gpt-oss": Architecture(
        "gpt_oss",
        settings={"attention.sliding_window": ("sliding_window", int)},
        assumed={"expert_gating_func": SOFTMAX_OF_CHOSEN, "attention.sliding_window_pattern": 2},
        tensors={"ffn_gate_inp": "mlp.router"},
        yarn_truncates=False,
    ),
    "granitemoe": _GRANITE,
    "llama": _MIXTRAL,
    "minimax-m2": replace(
        _MIXTRAL,
        model_type="minimax_m2",
        assumed={"expert_gating_func": SIGMOID},
        tensors=_MIXTRAL.tensors | {"exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias"},
        paired_rotary=False,
        partial_rotary=True,
    ),
    "olmoe": Architecture("olmoe", "num_experts", settings=_UNNORMALISED, switches=_BIAS),
    "qwen2moe": replace(
        _QWEN3,
        model_type="qwen2_moe",
        settings=_UNNORMALISED | {_SHARED_WIDTH: ("shared_expert_intermediate_size", int)},
        switches={"qkv_bias": "attn_q.bias"},
        tensors=_shared("mlp.shared_expert") | {"ffn_gate_inp_shexp": "mlp.shared_expert_gate"},
    ),
    "qwen3moe": _QWEN3,
}


def architecture_of(name: str, metadata: dict[str, Any]) -> Architecture:
    is_shared = name == "granitemoe" and metadata.get(f"{name}.{_SHARED_WIDTH}")
    return _GRANITE_SHARED if is_shared else ARCHITECTURES[name]
