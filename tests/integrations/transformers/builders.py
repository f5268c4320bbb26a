"""Small models of any family, made by transformers, whose matrices MXFP4 holds exactly."""

import importlib
import json
import re
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

import nibblemoe as nm
from tests.checkpoint.builders import MODELS, write

FIXTURES = sorted(path.name for path in MODELS.iterdir())
MIXED = "modelopt_mixed_deepseek_v3"  # FP4 experts and dense layers, and FP8 attention
TOKENS = torch.randint(3, 60, (2, 12), generator=torch.Generator().manual_seed(0))

# A family's config takes those of these that it has.
_SMALL = {
    **dict.fromkeys(["hidden_size", "moe_hidden_size", "out_hidden_size", "output_dim", "text_hidden_size"], 64),
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input", "unpadded_vocab_size", "ngram_vocab_size_base"], 96),
    **dict.fromkeys(["intermediate_size", "intermediate_size_mlp", "dense_intermediate_size", "ffn_hidden_size"], 128),
    **dict.fromkeys(["moe_intermediate_size", "expert_ffn_hidden_size"], 96),
    **dict.fromkeys(["shared_intermediate_size", "shared_expert_intermediate_size", "share_expert_dim"], 32),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_k", "moe_topk"], 2),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_heads", "mamba_n_heads", "o_groups"], 2),
    **dict.fromkeys(["n_group", "topk_group", "n_shared_experts", "first_k_dense_replace", "depth"], 1),
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "o_lora_rank"], 32),
    **dict.fromkeys(["mamba_chunk_size", "chunk_size", "mamba_d_state", "ssm_state_size"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads", "linear_num_heads", "index_n_heads"], 2),
    **{"num_hidden_layers": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "enable_moe_block": True},
    "moe_shared_expert_intermediate_size": 32,
    **dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim", "projector_hidden_size"], 64),
    **dict.fromkeys(["d_model", "encoder_ffn_dim", "downsample_hidden_size"], 40),
    "encoder_layers": 1,
    "adapter_out_dim": 64,
    **dict.fromkeys(["sliding_window", "attention_chunk_size"], 8),
}
_OWN = {
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]},
    "bailing_hybrid": {"num_expert_group": 1, "layer_group_size": 2},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [96, 32], "hidden_size": 256},
    "glm4v_moe_text": {"head_dim": 128},
    "kolibri1_1": {"index_num_heads": 1},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 32,
        "indexer_compress_ratio": 2,
    },
    "step3p5": {"sliding_window": 8, "num_sliding_attention_heads": 2},
    "inkling_vision": {"n_layers": 3, "patch_size": 2},
    "inkling_text": {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2},
    "dots3_note_text": {"per_layer_config": {}, "qk_nope_head_dim": 192},
    "dots3_note_vision_encoder": {"per_layer_config": {}, "mlp_layer_types": ["dense"] * 4, "adapter_in_dim": 64},
    "dots3_note_audio_encoder": {"adapter_input_size": 64},
    "muse_spark_audio": {"hidden_sizes": [32] * 4, "depths": [1] * 4},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 95},
    "longcat_flash": {"num_layers": 2},
    "diffusion_gemma": {"vision_config": {"model_type": "gemma4_vision", "hidden_size": 64, "num_hidden_layers": 1}},
    "zaya": {"num_experts_per_tok": 1},
    "hunyuan_v1_moe": {"head_dim": 32},
    "nemotron_h": {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 1},
}
_MODEL_TYPES = {"inkling": "inkling_mm_model", "qwen3_omni_moe": "qwen3_omni_moe_thinker"}


def families():
    """Every family on the installed transformers' experts interface, and Llama-4."""
    sources = (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
    found = {path.parent.name for path in sources if re.search(r"^@use_experts_impl", path.read_text(), re.M)}
    return sorted(found | {"llama4"})


def small_config(kind, **changes):
    default = kind()
    known = default.to_dict()
    fields = {
        name: value
        for name, value in _SMALL.items()
        if name in known and (known[name] is not None or "window" not in name)
    }
    parts = {name: part for name in kind.sub_configs if (part := getattr(default, name, None)) is not None}
    for name, part in parts.items():
        fields[name] = small_config(type(part), **(changes if name == "text_config" else {})).to_dict()
    return kind(**fields | _OWN.get(kind.model_type, {}) | ({} if "text_config" in parts else changes))


def small_model(model_type, **changes):
    """In float32, with any towers, and with weights large enough for every part to matter."""
    config = small_config(transformers.CONFIG_MAPPING[_MODEL_TYPES.get(model_type, model_type)], **changes)
    module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    kinds = [kind for kind in vars(module).values() if getattr(kind, "config_class", None) is type(config)]
    kind = next(kind for kind in kinds if re.search("For(Causal|Conditional|Block|Token)", kind.__name__))
    torch.manual_seed(0)
    model = kind._from_config(config, dtype=torch.float32, experts_implementation="eager").eval().requires_grad_(False)
    for module in model.modules():
        transposed = getattr(module, "is_transposed", type(module).__name__ == "Llama4TextExperts")
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.ndim >= 2 and parameter.is_floating_point() and re.fullmatch("weight|.*_proj", name):
                matrix = parameter.mT if transposed else parameter
                matrix.normal_(std=matrix.shape[-1] ** -0.5)
                if matrix.shape[-1] % 32 == 0:
                    matrix.copy_(nm.quantize(matrix, "mxfp4").dequantize())
            elif name.endswith("bias"):
                parameter.normal_(std=0.1)
    return model


def logits(model, tokens=TOKENS):
    torch.manual_seed(0)  # a diffusion model starts from noise
    return model(input_ids=tokens.to(model.device), use_cache=False).logits.float().cpu()


def assert_close(got, expected, tolerance=1e-4):
    assert (got - expected).abs().max() <= tolerance * max(1, expected.abs().max())


def expected(name):
    """What transformers gives for a fixture, in float32 on its exporter's own dequantised weights."""
    recorded = load_file(MODELS / name / "expected.safetensors")
    return recorded["input_ids"], recorded["logits"]


def assert_reproduces(model, name):
    tokens, recorded = expected(name)
    assert (logits(model, tokens) - recorded).abs().max() < 1e-4


def assert_resembles(got, wanted):
    """For 16 bits, where a near-tie in a router may change any one token."""
    assert got.isfinite().all()
    assert ((got - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median() < 0.04


def tensors_of(folder):
    return {name: tensor for file in folder.glob("model*.safetensors") for name, tensor in load_file(file).items()}


@contextmanager
def changed(name, folder):
    """Writes the fixture `name` to `folder`, with whatever is done to its tensors and its config."""
    tensors, config = tensors_of(MODELS / name), json.loads((MODELS / name / "config.json").read_text())
    yield tensors, config
    write(folder, tensors, config)
