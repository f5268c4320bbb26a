"""What `inspect` passes, the loaders load, and what they load, it passes."""

import json
import random
import sys

import pytest
import torch
from typer.testing import CliRunner

import nibblemoe as nm
from nibblemoe.cli import app
from tests.checkpoint.builders import MODELS, write
from tests.integrations.transformers.builders import FIXTURES, MIXED, changed, small_model, tensors_of

Q_PROJ = "model.layers.1.self_attn.q_proj.weight"


def inspect(folder, *flags):
    result = CliRunner().invoke(app, ["inspect", str(folder), "--json", *flags], catch_exceptions=False)
    report = json.loads(result.stdout)
    assert result.exit_code == bool(report["problems"])
    return report


def refusal(folder, layers):
    """The first that either loader gives."""
    try:
        for layer in layers:
            nm.load_experts(folder, layer)
        nm.load_model(folder)
    except nm.CheckpointError as error:
        return str(error)
    return None


def any_tensor(tensors, draw):
    """A tensor of the experts or another, equally often."""
    of_experts = draw.random() < 0.5
    return draw.choice(sorted(name for name in tensors if (".experts." in name) == of_experts))


def drop(tensors, config, draw):
    del tensors[any_tensor(tensors, draw)]


def add(tensors, config, draw):
    module = any_tensor(tensors, draw).rpartition(".")[0]
    name = draw.choice([f"{module}.bias", f"{module}.k_scale", f"{module}.extra", "mtp.fc.weight", "other.weight"])
    tensors[name] = torch.ones(draw.choice([(), (64,), (128,)]))


def reshape(tensors, config, draw):
    tensor = tensors[name := any_tensor(tensors, draw)]
    tensors[name] = draw.choice([tensor[None], tensor.flatten(), tensor.reshape(-1, *tensor.shape[1:])[1:]])


def retype(tensors, config, draw):
    dtype = draw.choice([torch.float32, torch.float16, torch.float64, torch.int32, torch.uint8, torch.float8_e4m3fn])
    name = any_tensor(tensors, draw)
    tensors[name] = tensors[name].float().to(dtype)


def poison(tensors, config, draw):
    name = any_tensor(tensors, draw)
    values = tensors[name].float().flatten()
    values[draw.randrange(len(values))] = draw.choice([torch.nan, torch.inf, -torch.inf, 0, 1e30])
    tensors[name] = values.view(tensors[name].shape).to(tensors[name].dtype)


def misconfigure(tensors, config, draw):
    text = config.get("text_config", config)
    key = draw.choice(sorted(key for key in text if type(text[key]) in (int, bool) or "act" in key))
    text[key] = draw.choice([None, "many", 0, 1, 65, 2 * (text[key] or 1), not text[key]])


MUTATIONS = [drop, add, reshape, retype, poison, misconfigure]


@pytest.mark.parametrize("name", FIXTURES)
def test_inspect_and_the_loaders_agree_on_damaged_checkpoints(name, tmp_path):
    sound = inspect(MODELS / name)
    assert (sound["problems"], sound["model_checked"], sound["values_checked"]) == ([], True, True)
    layers = [layer["layer"] for layer in sound["layers"]]
    for mutate in MUTATIONS:
        with changed(name, tmp_path) as (tensors, config):
            mutate(tensors, config, random.Random(f"{name} {mutate.__name__} 0"))
        problems, refused = inspect(tmp_path)["problems"], refusal(tmp_path, layers)
        assert bool(problems) == bool(refused), (mutate.__name__, problems, refused)


def test_a_missing_dense_weight_is_named(tmp_path):
    with changed("ct_mxfp4_qwen3_moe", tmp_path) as (tensors, _):
        del tensors[Q_PROJ]
    (problem,) = inspect(tmp_path, "--headers-only")["problems"]
    assert f"{Q_PROJ}: is missing" in problem


@pytest.mark.parametrize(("name", "value"), [("model.norm.weight", torch.nan), ("lm_head.weight", -torch.inf)])
def test_a_weight_that_is_not_finite_is_named_unless_only_headers_are_read(name, value, tmp_path):
    with changed(MIXED, tmp_path) as (tensors, _):
        tensors[name].view(-1)[-1] = value
    assert inspect(tmp_path)["problems"] == [refusal(tmp_path, [])]
    assert f"{name}: holds NaN or inf" in refusal(tmp_path, [])
    quick = inspect(tmp_path, "--headers-only")
    assert (quick["ok"], quick["values_checked"]) == (True, False)


def test_a_routing_bias_may_rule_an_expert_out(tmp_path):
    with changed(MIXED, tmp_path) as (tensors, _):
        tensors["model.layers.1.mlp.gate.e_score_correction_bias"][0] = -torch.inf
    assert (inspect(tmp_path)["problems"], refusal(tmp_path, [1])) == ([], None)


@pytest.mark.parametrize(("key", "limit"), [("num_experts_per_tok", 64), ("num_local_experts", 4096)])
def test_a_size_past_a_limit_is_named(key, limit, tmp_path):
    with changed("modelopt_nvfp4_mixtral", tmp_path) as (_, config):
        config[key] = limit + 1
    for message in inspect(tmp_path)["problems"][0], refusal(tmp_path, [0]):
        assert f"{key}={limit + 1}" in message
        assert f"at most {limit}" in message


def test_a_weight_that_transformers_converts_must_fit_too(tmp_path):
    small_model("minimax_m3_vl").save_pretrained(tmp_path / "whole")
    assert inspect(tmp_path / "whole")["problems"] == []
    tensors, config = tensors_of(tmp_path / "whole"), json.loads((tmp_path / "whole" / "config.json").read_text())
    name = next(name for name in tensors if name.endswith("shared_experts.up_proj.weight"))
    (problem,) = inspect(write(tmp_path / "cut", tensors | {name: tensors[name][1:]}, config))["problems"]
    assert "shape must be" in problem


def test_a_label_of_fp4_on_wider_weights_is_a_problem(tmp_path):
    small_model("qwen3_moe").bfloat16().save_pretrained(tmp_path)
    tensors, config = tensors_of(tmp_path), json.loads((tmp_path / "config.json").read_text())
    write(tmp_path, tensors, config | {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}})
    assert "declares FP4, but no weights are: the experts are bf16" in inspect(tmp_path)["problems"][0]
    assert "BF16" in refusal(tmp_path, [])


@pytest.mark.parametrize("lack", ["dense weights", "the model", "transformers"])
def test_it_says_when_only_the_experts_could_be_checked(lack, tmp_path, monkeypatch):
    with changed("ct_mxfp4_qwen3_moe", tmp_path) as (tensors, config):
        for name in [name for name in tensors if name == Q_PROJ or (lack == "dense weights" and "experts" not in name)]:
            del tensors[name]
        if lack == "the model":
            config["model_type"] = "mimo_v2"
    if lack == "transformers":
        monkeypatch.setitem(sys.modules, "transformers", None)
    report = inspect(tmp_path)
    assert (report["ok"], report["model_checked"]) == (True, False)
    cause = {"dense weights": "experts alone", "the model": "'mimo_v2' is not known", "transformers": "did not import"}
    assert cause[lack] in report["notes"][0]
    assert isinstance(nm.load_experts(tmp_path, 1), nm.Fp4Experts)


def test_a_quantised_head_may_stand_for_the_embedding_that_it_is_tied_to(tmp_path):
    with changed(MIXED, tmp_path) as (tensors, config):
        head = nm.quantize(tensors.pop("model.embed_tokens.weight"), "mxfp4")
        tensors |= {"lm_head.weight": head.codes, "lm_head.weight_scale": head.scales}
        config["tie_word_embeddings"] = True
    assert inspect(tmp_path)["problems"] == []
    assert torch.equal(nm.load_model(tmp_path, dtype=torch.float32).model.embed_tokens.weight, head.dequantize())
