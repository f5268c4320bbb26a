"""Config files and folders as people save them, and what the config decides."""

import json

import pytest

import nibblemoe as nm
from tests.checkpoint.builders import (
    ENCODINGS,
    INDEX,
    MODELS,
    assert_computes,
    assert_reproduces,
    config_for,
    copy_model,
    editing_json,
    per_expert,
    quantized,
    random_stacks,
    write,
)

SHARDED = "modelopt_nvfp4_qwen3_moe"
WEIGHTS = quantized(random_stacks(), "nvfp4")


def load_with(folder, config, weights=WEIGHTS):
    return nm.load_experts(write(folder, per_expert(weights, ENCODINGS["modelopt_nvfp4"]), config), 0)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_marks_and_crlf(encoding, tmp_path):
    folder = copy_model(SHARDED, tmp_path)
    for path in folder.glob("*.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert_reproduces(folder, SHARDED)


@pytest.mark.parametrize("model", [SHARDED, "ct_nvfp4_granitemoe", "gptoss_mxfp4", "modelopt_nvfp4_nemotron_h"])
def test_other_letter_case_in_values(model, tmp_path):
    folder = copy_model(model, tmp_path)
    text = (folder / "config.json").read_text()
    swapped = json.loads(text, object_hook=lambda o: {k: v.swapcase() if type(v) is str else v for k, v in o.items()})
    (folder / "config.json").write_text(json.dumps(swapped))
    assert_reproduces(folder, model)


def test_quantisation_declared_only_in_hf_quant_config(tmp_path):
    folder = copy_model(SHARDED, tmp_path)
    with editing_json(folder / "config.json") as config:
        del config["quantization_config"]
    assert_reproduces(folder, SHARDED)


@pytest.mark.parametrize("model", [SHARDED, "ct_nvfp4_qwen3_moe", "gptoss_mxfp4"])
def test_shards_without_an_index(model, tmp_path):
    folder = copy_model(model, tmp_path)
    (folder / INDEX).unlink()
    assert_reproduces(folder, model)


@pytest.mark.parametrize("count", [2, 3])
def test_shards_numbered_from_zero_without_an_index(count, tmp_path):
    folder = copy_model(SHARDED, tmp_path)
    (folder / INDEX).unlink()
    for number, path in enumerate(sorted(folder.glob("model-*"))):
        path.rename(folder / f"model-{number:05}-of-{count:05}.safetensors")
    assert_reproduces(folder, SHARDED)


def test_a_folder_of_symbolic_links_given_by_home_path(tmp_path, monkeypatch):
    for path in (MODELS / SHARDED).iterdir():
        (tmp_path / path.name).symlink_to(path)
    monkeypatch.setenv("HOME", str(tmp_path.parent))
    assert_reproduces(f"~/{tmp_path.name}", SHARDED)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "qwen3_5_moe", "hidden_size": 1, "text_config": config_for(WEIGHTS, "qwen3_5_moe_text")},
        {"model_type": "qwen3_5_moe", "text_config": config_for(WEIGHTS, None)},
        {"model_type": "kimi_k25", "text_config": config_for(WEIGHTS, "kimi_k2")},
        {"model_type": "qwen3_omni_moe", "thinker_config": {"text_config": config_for(WEIGHTS, "qwen3_omni_moe_text")}},
    ],
)
def test_multimodal_configs(config, tmp_path):
    assert_computes(load_with(tmp_path, config), WEIGHTS)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"hidden_act": "swish"}, {}),
        ({"hidden_act": "gelu"}, {"activation": "gelu"}),
        ({"hidden_act": "gelu_pytorch_tanh"}, {"activation": "gelu_tanh"}),
        ({"hidden_act": "relu2"}, {"activation": "relu2"}),
        ({"swiglu_limit": None, "num_experts": 3.0}, {}),
        ({"swiglu_limit": 2}, {"limit": 2}),
        (
            {"model_type": "minimax_m3_vl", "hidden_act": "swigluoai", "swiglu_alpha": 0.5, "swiglu_limit": 4},
            {"activation": "swiglu_oai", "alpha": 0.5, "limit": 4},
        ),
    ],
)
def test_the_config_refines_the_family(settings, options, tmp_path):
    layer = load_with(tmp_path, config_for(WEIGHTS) | settings)
    assert layer.activation == options.get("activation", "silu")
    assert_computes(layer, WEIGHTS, **options)


def test_latent_experts_are_narrower_than_the_model(tmp_path):
    weights = {role: WEIGHTS[role] for role in ("up", "down")}
    config = config_for(weights, "nemotron_h", hidden_size=256, moe_latent_size=64)
    assert_computes(load_with(tmp_path, config, weights), weights, activation="relu2")


def rotated_at(location):
    groups = {"R4": {"type": "hadamard", "apply": [{"targets": ["re:.*down_proj"], "location": location}]}}
    return {
        "quantization_config": {"quant_method": "compressed-tensors", "transform_config": {"config_groups": groups}}
    }


def test_rotations_folded_into_the_weights_are_no_obstacle(tmp_path):
    assert_computes(load_with(tmp_path, config_for(WEIGHTS, **rotated_at("weight_input"))), WEIGHTS)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "new_moe"}, "model_type 'new_moe' is not a known"),
        ({"model_type": None}, "has no model_type"),
        ({"hidden_act": "mish"}, "hidden_act 'mish' is not an activation"),
        ({"model_type": "lfm2_moe", "hidden_act": "gelu"}, "hidden_act='gelu' seems to change"),
        ({"hidden_act": None}, "hidden_act None is not an activation"),
        ({"swiglu_limit": -1}, "swiglu_limit.*got -1"),
        ({"swiglu_limit": "7"}, "swiglu_limit.*got '7'"),
        ({"model_type": "deepseek_v4", "swiglu_limit": None}, "swiglu_limit must be a positive number"),
        ({"hidden_size": "64"}, "hidden_size must be a positive whole number, got '64'"),
        ({"hidden_size": float("inf")}, "hidden_size must be a positive whole number"),
        ({"num_experts": 0}, "num_experts must be a positive whole number, got 0"),
        ({"num_experts": True}, "num_experts must be a positive whole number, got True"),
        ({"n_routed_experts": 4}, "num_experts=3 and n_routed_experts=4 disagree"),
        ({"text_config": [1]}, "text_config must be a JSON object"),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method 'awq'"),
        (rotated_at("input"), "'R4' rotates activations"),
    ],
)
def test_what_cannot_be_identified_is_an_error(settings, message, tmp_path):
    with pytest.raises(nm.CheckpointError, match=rf"config\.json.*{message}"):
        load_with(tmp_path, config_for(WEIGHTS) | settings)


@pytest.mark.parametrize("model", [SHARDED, "gptoss_mxfp4", "modelopt_nvfp4_llama4"])
@pytest.mark.parametrize("key", ["num_local_experts", "hidden_size", "intermediate_size"])
@pytest.mark.parametrize("size", [2, 2**60])
def test_claimed_sizes_are_checked_before_anything_is_allocated(model, key, size, tmp_path):
    folder = copy_model(model, tmp_path)
    with editing_json(folder / "config.json") as config:
        key = f"moe_{key}" if f"moe_{key}" in config else key
        config[key] = size
    with pytest.raises(nm.CheckpointError, match=rf"\.safetensors: model\.layers\.0.*config\.json has .*{key}={size}"):
        nm.load_experts(folder, 0)


@pytest.mark.parametrize("file", ["config.json", INDEX])
@pytest.mark.parametrize("content", [b"", b'{"model_type": ', b"[]", b"\xff\x00\x80", b"[" * 100_000], ids=range(5))
def test_files_that_are_not_json_objects(file, content, tmp_path):
    folder = copy_model(SHARDED, tmp_path)
    (folder / file).write_bytes(content)
    with pytest.raises(nm.CheckpointError, match=f"{file}: .*JSON"):
        nm.load_experts(folder, 0)


def test_a_checkpoints_code_is_never_run(tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert_computes(load_with(tmp_path, config_for(WEIGHTS, auto_map={"AutoConfig": "custom.Config"})), WEIGHTS)
    assert not (tmp_path / "ran").exists()
