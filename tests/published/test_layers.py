"""The routed experts of published checkpoints, shrunk, under their own names, dtypes and config keys.

They are rebuilt from public reports, configs and other engines' loaders, and not from the weights. DeepSeek-V4.1's
tensor names are taken from V4, and Mistral's names for scales from compressed-tensors. What one key or one spelling
means is tested in tests/checkpoint; here they meet as they do in a model.
"""

import json
import re
import sys

import pytest
import torch

import nibblemoe as nm
from nibblemoe.checkpoint.report import inspect_checkpoint
from tests.checkpoint.builders import (
    ENCODINGS,
    MODELS,
    NUMBERED,
    PROJECTIONS,
    assert_reproduces,
    per_expert,
    quantized,
    random_stacks,
    write,
)
from tests.checkpoint.export.test_convert import tensors_of
from tests.checkpoint.models.test_function import after, assert_follows, before, situ, swiglu

CT_NVFP4 = {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}
BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
SIZES = {"hidden_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 3}

STEP = SIZES | {
    "model_type": "step3p5", "intermediate_size": 128, "num_nextn_predict_layers": 1, "moe_layers_enum": "1,2",
    "moe_num_experts": 3, "moe_top_k": 2, "swiglu_limits": [0.0, 0.0, 7, 0.0],
    "swiglu_limits_shared": [0.0, 0.0, 16, 0.0], "quantization_config": CT_NVFP4,
}  # fmt: skip
LING = SIZES | {
    "model_type": "bailing_hybrid", "num_experts": 3, "first_k_dense_replace": 1, "hidden_act": "silu",
    "expert_swiglu_limit_list": [0, 0, 4], "share_expert_swiglu_limit_list": [0, 5, 7],
    "quantization_config": BLOCK_FP8 | {"routed_experts_quant_method": "mxfp4", "routed_experts_group_size": 32},
}  # fmt: skip
KIMI = {"model_type": "kimi_k3", "text_config": SIZES | {
    "model_type": "kimi_linear", "hidden_size": 128, "routed_expert_hidden_size": 64, "first_k_dense_replace": 1,
    "num_experts": 3, "num_experts_per_token": 2, "hidden_act": "situ", "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0, "latent_moe_use_norm": True,
    "quantization_config": {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"},
}}  # fmt: skip
MIMO = SIZES | {
    "model_type": "mimo_v2", "intermediate_size": 128, "moe_layer_freq": [0, 1, 1], "n_routed_experts": 3,
    "num_experts_per_tok": 2, "hidden_act": "silu", "attention_projection_layout": "fused_qkv",
    "quantization_config": BLOCK_FP8 | {"store_dtype": "mxfp4", "mxfp4_block_size": 32},
}  # fmt: skip
DEEPSEEK = {
    "model_type": "deepseek_v41",
    "text_config": SIZES | {
        "model_type": "deepseek_v41_text", "n_routed_experts": 3, "num_experts_per_tok": 2, "hidden_act": "silu",
        "swiglu_limit": 10.0, "dspark_n_routed_experts": 2,
    },
    "quantization_config": BLOCK_FP8 | {"weight_block_size": [32, 32], "scale_fmt": "ue8m0", "expert_dtype": "fp4"},
}  # fmt: skip

FIELDS = ENCODINGS | {
    "ling_mxfp4": lambda q: {"weight": q.codes.view(torch.int8), "weight_scale_inv": q.scales.view(torch.uint8)}
}
# Its config, the block that holds a layer's experts, their encoding and names, and what layers 1 and 2 compute.
PUBLISHED = {
    "Step-3.5": (STEP, "model.layers.{}.moe", "ct_nvfp4", PROJECTIONS, [swiglu, after(7)]),
    "Ling-3.0": (LING, "model.layers.{}.mlp", "ling_mxfp4", PROJECTIONS, [swiglu, after(4)]),
    "Kimi-K3": (KIMI, "language_model.model.layers.{}.block_sparse_moe", "ct_mxfp4", NUMBERED, [situ(4, 25)] * 2),
    "MiMo-V2.5": (MIMO, "model.layers.{}.mlp", "modelopt_mxfp4", PROJECTIONS, [swiglu] * 2),
    "DeepSeek-V4.1": (DEEPSEEK, "layers.{}.ffn", "deepseek_mxfp4", NUMBERED, [before(10)] * 2),
}


@pytest.fixture(autouse=True)
def _without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)


@pytest.mark.parametrize("name", PUBLISHED)
def test_each_layer_computes_its_own_function(name, tmp_path):
    config, block, encoding, names, functions = PUBLISHED[name]
    layers, tensors = {index: quantized(random_stacks(seed=index), encoding[-5:]) for index in (1, 2)}, {}
    for index, weights in layers.items():
        tensors |= per_expert(weights, FIELDS[encoding], block.format(index), names)
    write(tmp_path, tensors, config)
    for (index, weights), function in zip(layers.items(), functions, strict=True):
        assert_follows(nm.load_experts(tmp_path, index), function, weights)


def test_mistral_large_3_with_params_json_and_consolidated_files(tmp_path):
    weights, file = quantized(random_stacks(), "nvfp4"), "consolidated-00001-of-00001.safetensors"
    moe = {"num_experts": 3, "num_experts_per_tok": 2, "expert_hidden_dim": 32, "first_k_dense_replace": 1}
    tensors = per_expert(weights, ENCODINGS["ct_nvfp4"], "layers.1", NUMBERED)
    write(tmp_path, tensors, {"dim": 64, "hidden_dim": 128, "n_layers": 2, "moe": moe, "quantization_config": CT_NVFP4})
    (tmp_path / "config.json").rename(tmp_path / "params.json")
    (tmp_path / "model.safetensors").rename(tmp_path / file)
    (tmp_path / "consolidated.safetensors.index.json").write_text(
        json.dumps({"weight_map": dict.fromkeys(tensors, file)})
    )
    assert_follows(nm.load_experts(tmp_path, 1), swiglu, weights)
    assert inspect_checkpoint(tmp_path).problems == []


def test_the_original_folder_of_gpt_oss_gives_the_numbers_of_its_parent(tmp_path):
    parent = MODELS / "gptoss_mxfp4"
    tensors = {name: tensor for name, tensor in tensors_of(parent).items() if ".mlp." in name}
    for pattern, replacement in {
        r"^model\.layers": "block",
        r"\.router\.": ".gate.",
        r"experts\.gate_up_proj": "mlp1",
        r"experts\.down_proj": "mlp2",
        r"_(blocks|scales)$": r"_weight.\1",
    }.items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    config = json.loads((parent / "config.json").read_text())
    same = ["num_hidden_layers", "vocab_size", "hidden_size", "intermediate_size", "head_dim", "sliding_window"]
    own = {"num_experts": 8, "experts_per_token": 4, "swiglu_limit": 7.0, "initial_context_length": 4096}
    assert_reproduces(write(tmp_path, tensors, {key: config[key] for key in same} | own), parent.name)
    assert inspect_checkpoint(tmp_path).problems == []
