"""What each model_type's routed experts compute, and how it fuses them, as in transformers or else in vLLM."""

from dataclasses import dataclass, replace
from typing import Any

from nibblemoe.formats.activation import OAI_LIMIT, Activation

_SILU, _GELU_TANH, _RELU2 = (Activation(name, None, None) for name in ("silu", "gelu_tanh", "relu2"))
_CLAMPED_SILU = replace(_SILU, limit=10.0)


@dataclass(frozen=True)
class Family:
    inner_key: str = "moe_intermediate_size"  # the config's name for I
    latent_key: str | None = None  # its name for H, where the experts may be narrower than the model
    activation: Activation = _SILU  # unless the config has one of the next three keys
    activation_key: str | None = "hidden_act"  # None where the model has only the one activation
    limit_key: str = "swiglu_limit"
    alpha_key: str = "swiglu_alpha"
    clamps_after: bool = False  # a limit bounds SiLU's result, and not the gate
    gated: bool = True
    biased: bool = False
    weight_on_input: bool = False
    transposed: bool = False  # fused weights are [E, K, N]
    interleaved: bool = False  # fused rows alternate gate and up; otherwise the gate is the first half
    normed: bool = False  # each expert's output goes through a norm before it is weighted
    image_experts: bool = False  # as many again follow the experts for text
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
_CLAMPED = Family(activation_key=None, activation=_CLAMPED_SILU)
_NEMOTRON = Family(latent_key="moe_latent_size", activation_key="mlp_hidden_act", activation=_RELU2, gated=False)
_INKLING2 = Family(
    activation=Activation("situ", 25.0, 4.0),
    activation_key=None,
    limit_key="mlp_up_softcap",
    alpha_key="mlp_gate_softcap",
)

# A multimodal model's text part, "<name>_text", is listed as "<name>". The whole is listed where its text part may
# have no model_type of its own.
_MODEL_TYPES = {
    _QWEN: (
        "afmoe alice_ai axk1 axk2 bailing_moe bailing_moe_linear beam deepseek deepseek_ocr deepseek_ocr2 deepseek_v2 "
        "deepseek_v3 deepseek_v32 deepseek_vl_v2 dots1 dots3_note ernie4_5_moe flint glm4_moe glm4_moe_lite glm4v_moe "
        "glm_moe_dsa hy_v3 inkling inkling_mm_model intern_s2_preview interns1_pro k2_horizon kimi_k25 kimi_vl "
        "kolibri1 kolibri1_1 laguna lara_mini mellum mimo_v2 mimo_v2_flash minicpm5_moe mistral4 mistral_large4 "
        "pangu_ultra_moe param2moe qwen2_moe qwen3_5_moe qwen3_moe qwen3_next qwen3_omni_moe qwen3_vl_moe qwen4_exp "
        "qwen4_moe sarvam_mla sarvam_moe solar_open step3 step3_vl unlimited-ocr unlimited_ocr zaya"
    ),
    _MIXTRAL: (
        "cohere2_moe flex_olmo granitemoe granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe jamba "
        "minicpm minimax minimax_m2 mixtral olmoe phimoe"
    ),
    Family(runs_as="deepseek_v3"): "kimi_k2",
    Family(latent_key="routed_expert_hidden_size"): "kimi_k3 kimi_k31 kimi_linear",
    Family(inner_key="expert_ffn_hidden_size"): "longcat_flash longcat_flash_ngram",
    Family(image_experts=True): "ernie4_5_moe_vl ernie4_5_vl_moe",
    Family(latent_key="moe_hidden_size", normed=True): "muse_spark",
    Family(activation=_CLAMPED_SILU): "deepseek_v4 deepseek_v41",
    _CLAMPED: "glm5_next hy_v4 hy_v4_vl",
    replace(_CLAMPED, latent_key="routed_expert_hidden_size"): "hy_v4_flash hy_v4_flash_vl",
    Family(limit_key="swiglu_limits"): "exaone_moe",
    Family(limit_key="expert_swiglu_limit_list", clamps_after=True): "bailing_hybrid bailing_moe_v3_vl",
    Family(activation_key=None, limit_key="swiglu_limits", clamps_after=True): "step3p5 step3p7 step5 step5_vl",
    _INKLING2: "inkling2 inkling2_loop inkling2_model",
    Family(activation_key=None): "lfm2_moe",
    Family(activation_key=None, activation=Activation("geglu_plus_one", None, None)): "moondream3",
    Family(activation_key="hidden_activation", activation=_GELU_TANH): "diffusion_gemma gemma4",
    _NEMOTRON: "nemotron4 nemotron_h nemotron_h_puzzle",
    Family(activation_key=None, activation=_RELU2, gated=False, transposed=True, normed=True): "ergo",
    replace(_MIXTRAL, activation_key="activation_function"): "jetmoe",
    replace(_MIXTRAL, activation_key=None, transposed=True): "aria",
    replace(_MIXTRAL, weight_on_input=True, transposed=True, stays_fused=True): "llama4",
    _SWIGLU_OAI: "minimax_m3 minimax_m3_vl",
    replace(_OPENAI, interleaved=True, stays_fused=True, own_method="mxfp4"): "gpt_oss",
    _OPENAI: "openai_privacy_filter",
}
FAMILIES = {name: family for family, names in _MODEL_TYPES.items() for name in names.split()}
# Models that vLLM knows by their class alone, and a model_type whose experts are the same.
ARCHITECTURES = {
    "LongcatFlashForCausalLM": "longcat_flash",
    "LongcatFlashNgramForCausalLM": "longcat_flash_ngram",
    "PanguProMoEV2ForCausalLM": "pangu_ultra_moe",
}
