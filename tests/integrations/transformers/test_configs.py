"""From a config to a model: what transformers would pass over, choke on, or leave changed."""

import contextlib
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch.nn.functional import silu

import nibblemoe as nm
from nibblemoe.checkpoint.models.families import FAMILIES
from nibblemoe.checkpoint.report import inspect_checkpoint
from nibblemoe.cli.models import load_baseline
from tests.checkpoint.builders import MODELS, copy_model, editing_json
from tests.checkpoint.builders import assert_reproduces as assert_layer
from tests.integrations.transformers.builders import (
    MIXED,
    assert_close,
    assert_reproduces,
    changed,
    families,
    logits,
    small_model,
)

QWEN, NEMOTRON = "modelopt_nvfp4_qwen3_moe", "modelopt_nvfp4_nemotron_h"
OLD = transformers.__version__.startswith("5.17.")


def load(folder, **keywords):
    return nm.load_model(folder, dtype=torch.float32, **keywords)


def with_settings(name, parent, **settings):
    folder = copy_model(name, parent)
    with editing_json(folder / "config.json") as config:
        config |= settings
    return folder


def saved(model, folder, *without, **settings):
    model.save_pretrained(folder)
    with editing_json(folder / "config.json") as config:
        config |= settings
        for key in without:
            config.pop(key, None)
    return folder


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("step3p7", {"swiglu_limits": [1, 0, 16, 0.5]}),
        ("bailing_hybrid", {"expert_swiglu_limit_list": [0, 0.5, 0, 16]}),
        ("inkling2", {"mlp_gate_softcap": 0.5, "mlp_up_softcap": 2.0}),
    ],
)
def test_both_loaders_take_each_layers_constants(family, settings, tmp_path, caplog):
    if family not in families():
        pytest.skip("is not on this transformers' experts interface")
    original = small_model(family, **settings)
    model = load(saved(original, tmp_path), quantize="mxfp4")
    assert_close(logits(model), logits(original))
    assert "transformers' " not in caplog.text
    *_, last = (module for module in model.modules() if isinstance(module, nm.Fp4Experts))
    alone = nm.load_experts(tmp_path, 3, quantize="mxfp4")
    inputs = torch.randn(3, 64) * 20, torch.tensor([[0], [1], [2]]), torch.ones(3, 1)
    assert torch.equal(alone(*inputs), last(*inputs))
    assert alone.limit is not None


def test_a_limit_that_transformers_passes_over_is_obeyed_with_one_warning(tmp_path, caplog):
    original = small_model("mixtral")
    model = load(saved(original, tmp_path, swiglu_limit=0.5), quantize="mxfp4")
    (warning,) = caplog.messages
    assert "limit=0.5 as it says, though transformers' MixtralExperts would have limit=None" in warning
    for layer in original.model.layers:

        def clamped(x, ids, weights, experts=layer.mlp.experts):
            gate, up = torch.einsum("tsnk,tk->tsn", experts.gate_up_proj[ids], x).chunk(2, -1)
            inner = silu(gate.clamp(max=0.5)) * up.clamp(-0.5, 0.5)
            return torch.einsum("tsnk,tsk,ts->tn", experts.down_proj[ids], inner, weights)

        layer.mlp.experts.forward = clamped
    assert_close(logits(model), logits(original))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        (MIXED, "swiglu_limit", 2),  # its shared experts and dense layers would stay unclamped
        (MIXED, "swiglu_limits_shared", [0, 7]),
        (QWEN, "expert_act_clamp", 2),
        (QWEN, "hidden_act", "mish"),
        (QWEN, "hidden_act", "swirl"),
        (NEMOTRON, "block_configs", [{"num_experts_per_tok": 1}] * 4),
    ],
)
def test_what_it_cannot_obey_is_named(name, key, value, tmp_path):
    with pytest.raises(nm.CheckpointError, match=rf"config\.json: .*{key}"):
        load(with_settings(name, tmp_path, **{key: value}))


def test_gpt_oss_takes_its_constants_under_any_release(tmp_path):
    folder = with_settings("gptoss_mxfp4", tmp_path, swiglu_limit=2.0, swiglu_alpha=1.25)
    layer = load(folder).model.layers[0].mlp.experts.packed
    inputs = torch.randn(3, layer.hidden_size) * 20, torch.tensor([[0], [1], [2]]), torch.ones(3, 1)
    assert layer.limit == 2
    assert torch.equal(layer(*inputs), nm.load_experts(folder, 0)(*inputs))


def test_transformers_is_asked_about_a_later_family(tmp_path, monkeypatch):
    monkeypatch.delitem(FAMILIES, "llama4")
    monkeypatch.delitem(FAMILIES, "qwen3_moe")
    for name in "modelopt_nvfp4_llama4", QWEN:
        assert_layer(MODELS / name, name)
        assert not inspect_checkpoint(MODELS / name).problems
    with pytest.raises(nm.CheckpointError, match="without regard to swiglu_limit=3"):
        nm.load_experts(with_settings(QWEN, tmp_path, swiglu_limit=3), 0)


@pytest.mark.parametrize("model_type", ["NemotronH_Nano_Omni_Reasoning_V3", "nemotron_h_omni"])
def test_a_language_model_under_llm_config(model_type, tmp_path):
    with changed(NEMOTRON, tmp_path) as (tensors, config):
        for name in list(tensors):
            tensors[f"language_model.{name}"] = tensors.pop(name)
        tensors |= {f"{tower}.weight": torch.ones(2) for tower in ("mlp1.0", "sound_encoder.x", "vision_model.x")}
        text = {key: config.pop(key) for key in list(config) if key != "quantization_config"}
        config |= {"model_type": model_type, "llm_config": text}
    model = load(tmp_path)
    assert len(model.skipped_tensors) == 3
    assert_reproduces(model, NEMOTRON)
    model.save_pretrained(tmp_path / "saved")
    assert_reproduces(load(tmp_path / "saved"), NEMOTRON)


def test_minimax_m2_rotates_only_rotary_dim(tmp_path):
    original = small_model("minimax_m2", head_dim=32, partial_rotary_factor=0.5)
    folder = saved(original, tmp_path, "rope_parameters", "partial_rotary_factor", rotary_dim=16, rope_theta=5e6)
    assert original.model.rotary_emb.inv_freq.shape == (8,)
    assert_close(logits(load(folder, quantize="mxfp4")), logits(original))
    assert_close(logits(load_baseline(str(folder), torch.device("cpu"), torch.float32)), logits(original))


def test_mimos_window_is_so_many_tokens_before_the_query(tmp_path):
    original = small_model("mimo_v2_flash", sliding_window=5)
    folder = saved(original, tmp_path, sliding_window=4, sliding_window_size=4)
    assert_close(logits(load(folder, quantize="mxfp4")), logits(original))


def test_nemotrons_step_is_bounded_by_time_step_limit_alone(tmp_path):
    assert_reproduces(load(with_settings(NEMOTRON, tmp_path, time_step_min=5.0, time_step_max=9.0)), NEMOTRON)


@pytest.mark.parametrize(
    ("family", "settings"), [("hy_v4", {}), ("inkling", {}), ("granitemoehybrid", {"mamba_n_groups": 2})]
)
def test_what_the_oldest_release_computes_wrongly_is_refused(family, settings, tmp_path):
    if not OLD:
        pytest.skip("needs transformers 5.17")
    folder, fault = saved(small_model(family, **settings), tmp_path), r"transformers 5\.17\.\d+ gives wrong results"
    with pytest.raises(nm.CheckpointError, match=fault):
        load(folder, quantize="mxfp4")
    if family != "inkling":  # which is no causal language model to transformers
        with pytest.raises(nm.CheckpointError, match=fault):
            load_baseline(str(folder), torch.device("cpu"), torch.float32)


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
        assert torch.get_default_dtype() == dtype
    finally:
        torch.set_default_dtype(torch.float32)


def contents(model):
    return {**model.state_dict(), **dict(model.named_buffers())}


def assert_same(model, other):
    torch.testing.assert_close(contents(model), contents(other), rtol=0, atol=0)
    assert torch.equal(logits(model), logits(other))


@pytest.mark.parametrize("default", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("name", [MIXED, "gptoss_mxfp4", NEMOTRON])
def test_the_default_dtype_does_not_matter(name, default):
    with default_dtype(default):
        model = nm.load_model(MODELS / name)
    assert_same(model, nm.load_model(MODELS / name))


def test_four_threads_get_the_models_that_one_would():
    dtypes, patched = [torch.bfloat16, torch.float32, torch.float16, torch.bfloat16] * 2, torch.linspace
    with default_dtype(torch.float32), ThreadPoolExecutor(4) as pool:
        models = list(pool.map(lambda dtype: nm.load_model(MODELS / MIXED, dtype=dtype), dtypes))
    assert torch.linspace is patched
    for model, dtype in zip(models, dtypes, strict=True):
        assert_same(model, nm.load_model(MODELS / MIXED, dtype=dtype))


@pytest.mark.parametrize(
    ("key", "value"),
    [("num_hidden_layers", 10**6), ("head_dim", 4 * 10**8), ("num_labels", 10**8), ("num_local_experts", 10**9)],
)
def test_an_absurd_size_is_refused_at_once(key, value, tmp_path):
    folder, start = with_settings("modelopt_nvfp4_mixtral", tmp_path, **{key: value}), time.process_time()
    with pytest.raises(nm.CheckpointError, match=rf"config\.json: {key} must be at most \d+, got {value}"):
        nm.load_model(folder)
    assert time.process_time() - start < 1


def test_so_is_an_absurd_buffer(tmp_path):
    folder = saved(small_model("minimax"), tmp_path, block_size=60000)
    with pytest.raises(nm.CheckpointError, match="elements, and the limit is"):
        load(folder, quantize="mxfp4")


def test_byte_order_marks(tmp_path):
    folder = copy_model(QWEN, tmp_path)
    (folder / "config.json").write_text((folder / "config.json").read_text(), "utf-8-sig")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 77]}), "utf-8-sig")
    model = load(folder)
    assert model.generation_config.eos_token_id == [2, 77]
    assert_reproduces(model, QWEN)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("value", [[[2, 3]], [2, [3]], "2", [2.5]])
def test_stop_tokens_that_are_not_numbers(file, value, tmp_path):
    folder = copy_model(QWEN, tmp_path)
    (folder / "generation_config.json").unlink(missing_ok=True)
    fields = json.loads((folder / file).read_text()) if file == "config.json" else {}
    (folder / file).write_text(json.dumps(fields | {"eos_token_id": value}))
    with pytest.raises(nm.CheckpointError, match=rf"/{file}: .*eos_token_id"):
        load(folder)


def test_a_null_thinker(tmp_path):
    with pytest.raises(nm.CheckpointError, match="thinker_config must be a JSON object, got None"):
        load(with_settings(QWEN, tmp_path, thinker_config=None))


WRONG = [None, True, -1, 0, 1.5, 1e400, 10**400, "", "x", [], [None], [[1]], {}, {"a": None}]
ABSENT = [
    "thinker_config",
    "text_config",
    "llm_config",
    "vision_config",
    "per_layer_config",
    "block_configs",
    "moe",
    "dim",
    "architectures",
    "id2label",
    "num_labels",
    "rope_scaling",
    "layer_types",
    "swiglu_limit",
    "attn_implementation",
    "experts_implementation",
    "generation_config",
    "sliding_window",
    "decoder",
    "tie_word_embeddings",
    "return_dict",
    "output_hidden_states",
]


@pytest.mark.parametrize("name", [MIXED, "gptoss_mxfp4", NEMOTRON, "modelopt_nvfp4_llama4"])
def test_a_value_of_any_type_gives_a_model_or_a_checkpoint_error(name, tmp_path):
    pick, folder, refused = random.Random(name), copy_model(name, tmp_path), 0
    config = json.loads((folder / "config.json").read_text())
    for _ in range(25):
        key = pick.choice([*config, *ABSENT])
        (folder / "config.json").write_text(json.dumps(config | {key: pick.choice(WRONG)}))
        for loader in nm.load_model, lambda path: nm.load_experts(path, 1):
            try:
                loader(folder)
            except nm.CheckpointError as error:
                assert str(folder) in str(error)  # noqa: PT017
                refused += 1
    assert 5 < refused < 50
