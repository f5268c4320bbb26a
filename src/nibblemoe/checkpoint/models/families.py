"""What each model_type's routed experts compute, and how it fuses them. transformers' models define both."""

from dataclasses import dataclass, replace

from nibblemoe.formats.activation import OAI_LIMIT


@dataclass(frozen=True)
class Family:
    inner_key: str = "moe_intermediate_size"  # the config's name for I
    latent_key: str | None = None  # its name for H, where the experts may be narrower than the model
    activation_key: str | None = "hidden_act"  # None where the model pays the config's word no heed
    activation: str = "silu"
    limit: float | None = None  # unless the config has a swiglu_limit
    gated: bool = True
    biased: bool = False
    weight_on_input: bool = False
    transposed: bool = False  # fused weights are [E, K, N]
    interleaved: bool = False  # fused rows alternate gate and up; otherwise the gate is the first half


_QWEN = Family()
_MIXTRAL = Family(inner_key="intermediate_size")
_SWIGLU_OAI = replace(_MIXTRAL, activation_key=None, activation="swiglu_oai", limit=OAI_LIMIT)

# A multimodal model's text part, "<name>_text", is listed as "<name>".
_MODEL_TYPES = {
    _QWEN: (
        "afmoe axk1 axk2 deepseek_ocr2 deepseek_v2 deepseek_v3 deepseek_v32 dots1 ernie4_5_moe exaone_moe glm4_moe "
        "glm4_moe_lite glm4v_moe glm_moe_dsa hy_v3 kimi_k2 kimi_linear laguna mellum mimo_v2_flash mistral4 qwen2_moe "
        "qwen3_5_moe qwen3_moe qwen3_next qwen3_omni_moe qwen3_vl_moe qwen4_exp solar_open zaya "
        "bailing_hybrid beam dots3_note flint inkling kolibri1 kolibri1_1 lara_mini minicpm5_moe mistral_large4 "
        "qwen4_moe unlimited_ocr"
    ),
    _MIXTRAL: (
        "cohere2_moe flex_olmo granitemoe granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe jamba "
        "minimax minimax_m2 mixtral olmoe phimoe"
    ),
    Family(limit=10.0): "deepseek_v4",
    Family(activation_key=None, limit=10.0): "glm5_next hy_v4 hy_v4_vl",
    Family(activation_key=None): "lfm2_moe",
    Family(activation_key="hidden_activation", activation="gelu_tanh"): "gemma4",
    Family(latent_key="moe_latent_size", activation_key="mlp_hidden_act", activation="relu2", gated=False): (
        "nemotron_h"
    ),
    replace(_MIXTRAL, weight_on_input=True, transposed=True): "llama4",
    _SWIGLU_OAI: "minimax_m3_vl",
    replace(_SWIGLU_OAI, biased=True, transposed=True, interleaved=True): "gpt_oss",
    replace(_SWIGLU_OAI, biased=True, transposed=True): "openai_privacy_filter",
}
FAMILIES = {name: family for family, names in _MODEL_TYPES.items() for name in names.split()}

# The configs' names for the activations that we have.
ACTIVATION_NAMES = {
    **dict.fromkeys(["silu", "swish"], "silu"),
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate"], "gelu_tanh"),
    "gelu_tanh": "gelu_tanh",
    "relu2": "relu2",
}
