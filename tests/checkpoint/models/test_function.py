"""A key about the experts' function is obeyed, or is an error that names it. The right values are plain PyTorch."""

import json
import random
import re
import sys

import pytest
import torch
from torch.nn.functional import gelu, silu

import nibblemoe as nm
from nibblemoe.checkpoint.io import Folder
from nibblemoe.checkpoint.models.config import ModelConfig
from nibblemoe.checkpoint.models.families import FAMILIES
from tests.checkpoint.builders import ENCODINGS, per_expert, quantized, random_stacks, write

WEIGHTS = quantized(random_stacks(), "nvfp4")
UNGATED = {role: WEIGHTS[role] for role in ("up", "down")}
SITU = {"hidden_act": "situ", "activation_situ_beta": 4.0}


def swiglu(gate, up):
    return silu(gate) * up


def before(limit):
    return lambda gate, up: silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


def after(limit):
    return lambda gate, up: silu(gate).clamp(max=limit) * up.clamp(-limit, limit)


def situ(cap, up_cap=None):
    return lambda gate, up: (
        cap * (gate / cap).tanh() * gate.sigmoid() * (up_cap * (up / up_cap).tanh() if up_cap else up)
    )


def layer_one(folder, config, weights=WEIGHTS):
    tensors = per_expert(weights, ENCODINGS["modelopt_nvfp4"], "model.layers.1.mlp")
    return nm.load_experts(write(folder, tensors, config), 1)


def assert_follows(layer, function, weights=WEIGHTS, on_input=False):
    x = torch.randn(6, 64, generator=torch.Generator().manual_seed(0))
    matrices = {role: stack[2].dequantize().float() for role, stack in weights.items()}
    gate, up = (x * (0.5 if on_input else 1) @ matrices.get(role, matrices["up"]).T for role in ("gate", "up"))
    expected = function(gate, up) @ matrices["down"].T * (1 if on_input else 0.5)
    y = layer(x, torch.full((6, 1), 2), torch.full((6, 1), 0.5))
    assert (y - expected).norm() < 1e-5 * expected.norm()


def describe(folder, config, layer=1):
    (folder / "config.json").write_text(json.dumps(config))
    return ModelConfig(Folder(folder)).describe(layer=layer)


@pytest.mark.parametrize(
    ("model_type", "settings", "function"),
    [
        (
            "bailing_hybrid",
            {"expert_swiglu_limit_list": [9, 2, 0], "share_expert_swiglu_limit_list": [5] * 3},
            after(2),
        ),
        ("bailing_hybrid", {"expert_swiglu_limit_list": [9, 0, 4]}, swiglu),
        ("bailing_hybrid", {"expert_swiglu_limit_list": [9], "num_hidden_layers": 1}, swiglu),  # a draft layer
        ("step3p5", {"swiglu_limits": [None, 1.5]}, after(1.5)),
        ("step5", {"swiglu_limits": [7, None]}, swiglu),
        ("exaone_moe", {"swiglu_limits": [0.0, 2.0]}, before(2)),
        ("exaone_moe", {"swiglu_limit": 2.0}, before(2)),
        ("deepseek_v41_text", {}, before(10)),
        ("hy_v4_flash", {"swiglu_limit": 3, "hidden_size": 256, "routed_expert_hidden_size": 64}, before(3)),
        ("qwen3_moe", {"per_layer_config": {"01": {"swiglu_limit": 2}, "10": {"swiglu_limit": 1}}}, before(2)),
        ("kimi_linear", SITU | {"activation_situ_linear_beta": 5}, situ(4, 5)),
        ("kimi_linear", SITU, situ(4)),
        ("inkling2_text", {"hidden_act": "silu", "mlp_gate_softcap": 2, "mlp_up_softcap": 3}, situ(2, 3)),
        ("jetmoe", {"activation_function": "gelu"}, lambda gate, up: gelu(gate) * up),
        ("moondream3_text", {}, lambda gate, up: gelu(gate) * (up + 1)),
        (None, {"architectures": ["LongcatFlashForCausalLM"], "expert_ffn_hidden_size": 32}, swiglu),
    ],
)
def test_keys_that_are_obeyed(model_type, settings, function, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert_follows(layer_one(tmp_path, {"model_type": model_type} | settings), function)


def test_a_cap_on_squared_relu(tmp_path):
    layer = layer_one(tmp_path, {"model_type": "nemotron4_text", "activation_clamp_value": 3}, UNGATED)
    assert_follows(layer, lambda _, up: (3 * (up / 3).tanh()).relu().square(), UNGATED)


def test_the_weight_on_the_input(tmp_path):
    layer = layer_one(tmp_path, {"model_type": "laguna", "moe_apply_router_weight_on_input": True})
    assert_follows(layer, swiglu, on_input=True)


@pytest.mark.parametrize("key", ["text_config", "llm_config", "language_config"])
def test_a_nested_config(key, tmp_path):
    text = {"model_type": "step3p5", "swiglu_limits": [0, 2]}
    config = {"model_type": "any_wrapper", "hidden_act": "gelu", "vision_config": {"swiglu_limit": 1}, key: text}
    assert_follows(layer_one(tmp_path, config), after(2))


@pytest.mark.parametrize(
    ("model_type", "settings", "named"),
    [
        ("bailing_hybrid", {"expert_swiglu_limit_list": [4]}, "expert_swiglu_limit_list has 1 entries"),
        ("bailing_hybrid", {"expert_swiglu_limit_list": [0, -4]}, "expert_swiglu_limit_list is unusable"),
        ("bailing_hybrid", {"expert_swiglu_limit_list": [0, 4], "hidden_act": "gelu"}, "expert_swiglu_limit_list"),
        ("bailing_hybrid", {"swiglu_limit": 4}, "swiglu_limit=4"),
        ("qwen3_moe", {"swiglu_limits": [0, 4]}, "swiglu_limits="),  # families differ on which side of SiLU
        ("qwen3_moe", {"swiglu_alpha": 1.702}, "swiglu_alpha="),
        ("qwen3_moe", {"hidden_activation": "gelu"}, "hidden_activation="),
        ("minimax_m3", {"swiglu_beta": 0}, "swiglu_beta=0"),
        ("gpt_oss", {"hidden_act": "gelu"}, "hidden_act="),
        ("kimi_linear", {"hidden_act": "situ"}, "needs activation_situ_beta"),
        ("kimi_linear", {"activation_situ_beta": 4}, "activation_situ_beta="),
        ("kimi_linear", SITU | {"swiglu_limit": 7}, "swiglu_limit="),
        ("laguna", {"moe_apply_router_weight_on_input": "yes"}, "moe_apply_router_weight_on_input must be"),
        ("outer", {"swiglu_limit": 3, "text_config": {"model_type": "deepseek_v4"}}, "swiglu_limit=3"),
        (None, {"dim": 64, "moe": {"num_experts": 3, "expert_clamp": 3}}, "expert_clamp=3"),
    ],
)
def test_keys_that_are_refused(model_type, settings, named, tmp_path):
    with pytest.raises(nm.CheckpointError, match=rf"config\.json: .*{named}"):
        describe(tmp_path, {"model_type": model_type} | settings)


def test_an_unknown_key_of_that_kind_is_named_in_every_family(tmp_path):
    pick = random.Random(0)
    keys = [
        "expert_swiglu_clamp",
        "swiglu_clamp_value",
        "moe_act_limit",
        "expert_activation",
        "moe_activation_func",
        "geglu_limit",
        "activation_clamp",
        "ffn_clip_value",
        "expert_gate_limit",
        "moe_up_softcap",
        "routed_expert_limits",
        "glu_linear_offset",
        "score_before_experts",
        "moe_router_weight_on_input",
        "mlp_act_fn",
        "clamp_limit",
    ]
    for model_type in FAMILIES:
        for key in pick.sample(keys, 2):
            setting = {key: pick.choice([3, 0.5, [0, 4.0], "mish", True])}
            config = {"model_type": model_type} | pick.choice([setting, {"moe_config": setting}])
            with pytest.raises(nm.CheckpointError, match=re.escape(f"{key}={setting[key]!r}")):
                describe(tmp_path, config)
        off = {key: pick.choice([None, 0, False, [0, 0.0]]) for key in keys}
        assert describe(tmp_path, {"model_type": model_type} | off) == describe(tmp_path, {"model_type": model_type})


def test_published_keys_about_other_parts_are_no_obstacle(tmp_path):
    published = {
        "activation_func": "swiglu", "bias_activation_fusion": True, "use_gated_activation": True, "linear_silu": True,
        "mamba_hidden_act": "silu", "time_step_limit": [0.0, 1e308], "final_logit_softcapping": 30.0, "clip_qkv": 8,
        "moe_router_activation_func": "sigmoid", "gate_activation": "sigmoid", "moe_router_logit_softcapping": 5.0,
        "swiglu_limits_shared": [0, 16], "moe_capacity": [128, 128], "routed_scaling_factor": 2.5, "swiglu_beta": 0.0,
        "activation_dropout": 0.1, "num_activated_experts": 2, "qk_l2_clip_threshold": 22.6, "fuse_swiglu": True,
    }  # fmt: skip
    assert_follows(layer_one(tmp_path, {"model_type": "qwen3_moe"} | published), swiglu)


def test_sizes_that_differ_by_layer(tmp_path):
    blocks = [{"block_type": "mamba"}, {"moe_intermediate_size": 32, "n_routed_experts": 3, "num_experts_per_tok": 2}]
    config = {"model_type": "nemotron_h_puzzle", "n_routed_experts": 8, "block_configs": blocks}
    assert_follows(layer_one(tmp_path, config, UNGATED), lambda _, up: up.relu().square(), UNGATED)
    assert describe(tmp_path, config).top_k.value == 2
    assert describe(tmp_path, {"model_type": "hunyuan_v1_moe", "moe_topk": [8, 6]}).top_k.value == 6
    blocks[1]["moe_intermediate_size"] = 64
    with pytest.raises(nm.CheckpointError, match="moe_intermediate_size=64"):
        layer_one(tmp_path, config, UNGATED)


def test_mixtral_as_its_maker_configures_it(tmp_path):
    described = describe(tmp_path, {"dim": 64, "hidden_dim": 32, "moe": {"num_experts": 3, "num_experts_per_tok": 2}})
    claims = described.experts, described.hidden, described.inner, described.top_k
    assert [claim.value for claim in claims] == [3, 64, 32, 2]


def test_an_unknown_family_without_transformers(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(FAMILIES, "mixtral")
    with pytest.raises(nm.CheckpointError, match="'mixtral' is not a known mixture-of-experts family"):
        layer_one(tmp_path, {"model_type": "mixtral"})
