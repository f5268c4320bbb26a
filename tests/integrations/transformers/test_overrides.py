"""The keywords that `load_model` shares with `from_pretrained`."""

import shutil

import pytest
import torch

import nibblemoe as nm
from tests.checkpoint.builders import MODELS
from tests.cli.recipes import recipe

pytest.importorskip("transformers")

from tests.integrations.transformers.builders import assert_close, assert_reproduces, changed, logits, small_model

QWEN = "modelopt_nvfp4_qwen3_moe"


def load(folder, **keywords):
    return nm.load_model(folder, dtype=torch.float32, **keywords)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        (QWEN, "num_experts_per_tok", 1),
        (QWEN, "rms_norm_eps", 0.5),
        (QWEN, "hidden_act", "gelu"),
        ("gptoss_mxfp4", "swiglu_limit", 0.05),
    ],
)
def test_an_override_is_as_good_as_a_change_to_the_file(name, key, value, tmp_path):
    with changed(name, tmp_path / "edited") as (_, config):
        config[key] = value
    with changed(name, tmp_path / "published") as (_, config):
        config.setdefault(key, 7.0)  # gpt-oss's limit, which not every release of transformers has a default for
    got = logits(load(tmp_path / "published", **{key: value}))
    assert got.equal(logits(load(tmp_path / "edited")))
    assert not got.equal(logits(load(MODELS / name)))


def test_rope_prevails_over_an_older_spelling_and_keeps_its_base(tmp_path):
    with changed(QWEN, tmp_path) as (_, config):
        del config["rope_parameters"]
        config |= {"rope_theta": 500.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    for key in "rope_parameters", "rope_scaling":
        frequencies = load(tmp_path, **{key: {"rope_type": "linear", "factor": 8.0}}).model.rotary_emb.inv_freq
        assert_close(frequencies, 500 ** -(torch.arange(len(frequencies)) / len(frequencies)) / 8)


def test_a_language_models_settings_may_be_nested_or_not(tmp_path):
    small_model("qwen3_vl_moe").save_pretrained(tmp_path)
    wanted = logits(small_model("qwen3_vl_moe", num_experts_per_tok=1))
    for change in {"num_experts_per_tok": 1}, {"text_config": {"num_experts_per_tok": 1}}:
        assert_close(logits(load(tmp_path, quantize="mxfp4", **change)), wanted)


def test_a_token_id_reaches_generate():
    assert load(MODELS / QWEN, eos_token_id=7).generation_config.eos_token_id == 7


@pytest.mark.parametrize(
    ("keywords", "error", "cause"),
    [
        ({"precison": "w4a4"}, TypeError, "'precison'.*did you mean 'precision'"),
        ({"num_experts_per_token": 1}, TypeError, "did you mean 'num_experts_per_tok'"),
        ({"torch_dtype": torch.float32}, TypeError, "did you mean 'dtype'"),
        ({"quantization_config": {}}, TypeError, "'quantization_config'"),
        ({"to_dict": 1}, TypeError, "'to_dict'"),
        ({"num_experts_per_tok": "two"}, ValueError, "num_experts_per_tok"),
        ({"num_hidden_layers": 10**6}, ValueError, "at most 1024"),
        ({"vocab_size": 7}, ValueError, "shape must be"),
        ({"architectures": ["Qwen3MoeModel"]}, ValueError, "one of Qwen3MoeForCausalLM"),
        ({"subfolder": "../gptoss_mxfp4"}, ValueError, "within the checkpoint"),
        ({"subfolder": "absent"}, ValueError, "absent: there is no such folder"),
    ],
)
def test_a_bad_keyword_is_an_error(keywords, error, cause):
    with pytest.raises(error, match=cause):
        nm.load_model(MODELS / QWEN, **keywords)


@pytest.mark.parametrize(
    ("stated", "dtype"),
    [({"dtype": "float32"}, torch.float32), ({"torch_dtype": "float16"}, torch.float16), ({}, torch.bfloat16)],
)
def test_auto_is_the_configs_dtype(stated, dtype, tmp_path):
    with changed(QWEN, tmp_path) as (_, config):
        del config["dtype"]
        config |= stated
    assert nm.load_model(tmp_path, dtype="auto").dtype == dtype


def test_a_subfolder():
    assert_reproduces(load(MODELS, subfolder=QWEN), QWEN)


def test_the_recipe(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(MODELS / QWEN, "granite-nvfp4")
    exec(recipe("python", "num_parameters", "tools.md"), names := {})
    assert names["model"].config.num_experts_per_tok == 4
    assert int(capsys.readouterr().out) == names["model"].num_parameters()
