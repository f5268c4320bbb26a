"""What each model_type's routed experts compute, and how it fuses them. transformers' models define both."""

from dataclasses import dataclass, replace
from typing import Any

from nibblemoe.formats.activation import OAI_LIMIT, Activation

_SILU, _GELU_TANH, _RELU2 = (Activation(name, None, None) for name in ("silu", "gelu_tanh", "relu2"))
_CLAMPED_SILU = replace(_SILU, limit=10.0)


@dataclass(frozen=True)
class Family:
    inner_key: str = "moe_intermediate_size"  # the config's name for I
    latent_key: str | None = None  # its name for H, where the experts may be narrower than the model
    activation_key: str | None = "hidden_act"  # None where the model pays the config's word no heed
    activation: Activation = _SILU  # unless the config has that key, a swiglu_limit or a swiglu_alpha
    gated: bool = True
    biased: bool = False
    weight_on_input: bool = False
    transposed: bool = False  # fused weights are [E, K, N]
    interleaved: bool = False  # fused rows alternate gate and up; otherwise the gate is the first half
    stays_fused: bool = False  # ModelOpt does not take its experts apart
    own_method: str | None = None  # the quant_method of a scheme that is made for it
    runs_as: str | None = None  # transformers' model_type for it, if that is another

    @property
    def function(self) -> dict[str, Any]:
        """What the experts compute, as keywords of `Fp4Experts`."""
        name, limit, alpha = self.activation.name, self.activation.limit, self.activation.alpha
        return {"activation": name, "limit": limit, "alpha": alpha, "weight_on_input": self.weight_on_input}


_QWEN = Family()
_MIXTRAL = Family(inner_key="intermediate_size")
_SWIGLU_OAI = replace(_MIXTRAL, activation_key=None, activation=Activation("swiglu_oai", OAI_LIMIT, None))
_OPENAI = replace(_SWIGLU_OAI, biased=True, transposed=True)

# A multimodal model's text part, "<name>_text", is listed as "<name>".
_MODEL_TYPES = {
    _QWEN: (
        "afmoe axk1 axk2 deepseek_ocr2 deepseek_v2 deepseek_v3 deepseek_v32 dots1 ernie4_5_moe exaone_moe glm4_moe "
        "glm4_moe_lite glm4v_moe glm_moe_dsa hy_v3 kimi_linear laguna mellum mimo_v2_flash mistral4 qwen2_moe "
        "qwen3_5_moe qwen3_moe qwen3_next qwen3_omni_moe qwen3_vl_moe qwen4_exp solar_open zaya "
        "bailing_hybrid beam dots3_note flint inkling kolibri1 kolibri1_1 lara_mini minicpm5_moe mistral_large4 "
        "qwen4_moe unlimited_ocr"
    ),
    _MIXTRAL: (
        "cohere2_moe flex_olmo granitemoe granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe jamba "
        "minimax minimax_m2 mixtral olmoe phimoe"
    ),
    Family(runs_as="deepseek_v3"): "kimi_k2",
    Family(activation=_CLAMPED_SILU): "deepseek_v4",
    Family(activation_key=None, activation=_CLAMPED_SILU): "glm5_next hy_v4 hy_v4_vl",
    Family(activation_key=None): "lfm2_moe",
    Family(activation_key="hidden_activation", activation=_GELU_TANH): "gemma4",
    Family(latent_key="moe_latent_size", activation_key="mlp_hidden_act", activation=_RELU2, gated=False): "nemotron_h",
    replace(_MIXTRAL, weight_on_input=True, transposed=True, stays_fused=True): "llama4",
    _SWIGLU_OAI: "minimax_m3_vl",
    replace(_OPENAI, interleaved=True, stays_fused=True, own_method="mxfp4"): "gpt_oss",
    _OPENAI: "openai_privacy_filter",
}
FAMILIES = {name: family for family, names in _MODEL_TYPES.items() for name in names.split()}
