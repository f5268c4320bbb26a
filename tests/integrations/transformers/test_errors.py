"""Every tensor is accounted for, and every error names the file, the tensor and the cause."""

import json
import re

import pytest
import torch

import nibblemoe as nm
from tests.checkpoint.builders import INDEX, MODELS, copy_model, editing_json
from tests.integrations.transformers.builders import MIXED, changed, tensors_of

FP4, FP8 = "model.layers.0.mlp.up_proj", "model.layers.0.self_attn.o_proj"
# One tensor of each kind, but for input scales, which are optional.
KINDS = [
    name
    for name in sorted(tensors_of(MODELS / MIXED))
    if re.search(r"^lm_head|embed|^model.norm|\.gate\.|0\.mlp\.up_proj|0\.self_attn\.o_proj|experts\.7\.down", name)
    if not name.endswith("input_scale")
]


def refusal(folder, **keywords):
    with pytest.raises(nm.CheckpointError) as caught:
        nm.load_model(folder, **keywords)
    assert str(caught.value).startswith(str(folder))
    return str(caught.value)


@pytest.mark.parametrize("name", KINDS)
def test_a_missing_tensor(name, tmp_path):
    with changed(MIXED, tmp_path) as (tensors, _):
        del tensors[name]
    assert f"{name}: is missing" in refusal(tmp_path)


@pytest.mark.parametrize("name", KINDS)
def test_a_misshapen_tensor(name, tmp_path):
    with changed(MIXED, tmp_path) as (tensors, _):
        tensors[name] = tensors[name][1:] if tensors[name].ndim else tensors[name].repeat(3)
    assert name in refusal(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        f"{FP4}.pre_quant_scale",
        f"{FP4}.bias",
        f"{FP8}.weight_scale_2",
        f"{FP8}.weight_scale_inv",
        "model.layers.0.self_attn.q_a_proj.weight_scale",
        "model.layers.0.mlp.experts.0.up_proj.weight",
        "model.layers.1.mlp.experts.0.up_proj.svdquant_lora_a",
        "model.layers.1.adapter.weight",
        "model.other_norm.weight",
        "layers.0.input_layernorm.weight",
    ],
)
def test_an_unknown_tensor(name, tmp_path):
    with changed(MIXED, tmp_path) as (tensors, _):
        tensors[name] = torch.ones(1)
    assert name in refusal(tmp_path)


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        (f"{FP4}.weight_scale", lambda t: t.view(torch.uint8).fill_(0x7F).view(t.dtype), "NaN"),
        (f"{FP4}.weight_scale_2", lambda t: t * torch.inf, "must be finite"),
        (f"{FP8}.weight_scale", lambda t: t * torch.nan, "must be finite"),
        (f"{FP8}.weight", lambda t: t.view(torch.float8_e5m2), "dtype must be F8_E4M3"),
        ("model.norm.weight", lambda t: t.int(), "dtype must be BF16"),
    ],
)
def test_a_tensor_that_cannot_be_used(name, spoil, cause, tmp_path):
    with changed(MIXED, tmp_path) as (tensors, _):
        tensors[name] = spoil(tensors[name])
    assert re.search(f"{name}: .*{cause}", refusal(tmp_path))


@pytest.mark.parametrize(
    ("gone", "named"), [(".1.mlp.experts.", "layers.1.mlp.experts"), (".0.", "layers.0.self_attn")]
)
def test_a_whole_missing_module(gone, named, tmp_path):
    with changed(MIXED, tmp_path) as (tensors, _):
        for name in [name for name in tensors if f"layers{gone}" in name]:
            del tensors[name]
    assert re.search(f"{named}.*missing", refusal(tmp_path))


def test_a_tensor_that_the_index_leaves_out(tmp_path):
    folder = copy_model("modelopt_nvfp4_qwen3_moe", tmp_path)
    with editing_json(folder / INDEX) as index:
        del index["weight_map"][name := "model.layers.0.self_attn.q_proj.input_scale"]
    assert f"{name}: is a tensor that {INDEX} does not list" in refusal(folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hidden_act": "mish"}, "the activation of DeepseekV3.* is none of those"),
        ({"hidden_act": "swirl"}, "'swirl' is not a name"),
        ({"model_type": "new_moe"}, "'new_moe' is not known to transformers"),
        ({"model_type": "llama", "num_attention_heads": 4}, "has no routed experts"),
        ({"hidden_size": "wide"}, "transformers refuses it"),
        ({"moe_intermediate_size": 32}, "shape must be"),
        ({"vocab_size": 100}, r"lm_head.weight: shape must be \(100, 128\)"),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method 'awq'"),
    ],
)
def test_a_config_that_does_not_fit(change, cause, tmp_path):
    with changed(MIXED, tmp_path) as (_, config):
        config |= change
    assert re.search(cause, refusal(tmp_path))


@pytest.mark.parametrize(("name", "activation"), [("gelu", "gelu"), ("gelu_new", "gelu_tanh"), ("relu2", "relu2")])
def test_an_activation_is_told_from_its_neighbours(name, activation, tmp_path):
    with changed(MIXED, tmp_path) as (_, config):
        config["hidden_act"] = name
    assert nm.load_model(tmp_path).model.layers[1].mlp.experts.packed.activation == activation


def test_a_damaged_generation_config(tmp_path):
    folder = copy_model(MIXED, tmp_path)
    (folder / "generation_config.json").write_text(json.dumps({"max_new_tokens": -1}))
    assert "generation_config.json" in refusal(folder)


@pytest.mark.parametrize(
    ("keywords", "error", "cause"),
    [
        ({"dtype": torch.int8}, TypeError, "dtype must be"),
        ({"quantize": "int4"}, ValueError, "quantize names a format"),
        ({"quantize": "mxfp4"}, nm.CheckpointError, "already ModelOpt NVFP4"),
        ({"device": "cpu", "device_map": "auto"}, ValueError, "not both"),
        ({"device": "cuda:99"}, RuntimeError, "cuda:99 is asked for"),
        ({"max_memory": {"cpu": "1GB"}}, ValueError, "max_memory limits a device_map"),
        ({"device_map": {"model": "cpu"}}, ValueError, "no device for lm_head"),
        ({"device_map": {"": "disk"}}, ValueError, "on disk"),
        ({"attn_implementation": "fast"}, ValueError, "fast"),
    ],
)
def test_a_bad_argument(keywords, error, cause):
    with pytest.raises(error, match=cause):
        nm.load_model(MODELS / MIXED, **keywords)
