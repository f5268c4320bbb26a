"""The sizes that `inspect` foretells, against those of what is then loaded, cached and written."""

import pytest
import torch
from safetensors.torch import load_file

import nibblemoe as nm
from nibblemoe.checkpoint.export import quantize_checkpoint
from nibblemoe.kernels.layouts.records import RecordLayout
from nibblemoe.layers import store
from tests.checkpoint.builders import MODELS
from tests.checkpoint.io.test_hub import MODEL, REPO, hub  # noqa: F401

pytest.importorskip("transformers")

from nibblemoe.integrations.transformers import footprint
from tests.integrations.transformers.builders import MIXED, small_model
from tests.integrations.transformers.test_mixed import with_one_layer_expanded
from tests.integrations.transformers.test_survey import inspect


def held(model, part=""):
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return sum({each.data_ptr(): each.nbytes for name, each in tensors if part in name}.values())


def assert_foretold(folder, monkeypatch, **options):
    memory, on_cpu = inspect(folder, "--headers-only")["memory"], nm.load_model(folder, **options)
    monkeypatch.setattr(store, "layout_for", RecordLayout)
    as_on_gpu = nm.load_model(folder, **options)
    assert (memory["on_cpu"], memory["offloaded_on_host"]) == (held(on_cpu), held(on_cpu, ".packed."))
    assert memory["on_gpu"] == held(as_on_gpu)
    assert memory["offloaded_on_gpu"] == held(as_on_gpu) - held(as_on_gpu, ".packed.")


@pytest.mark.parametrize("name", [MIXED, "gptoss_mxfp4", "modelopt_nvfp4_nemotron_h", "ct_nvfp4_granitemoe"])
def test_the_weights(name, monkeypatch):
    assert_foretold(MODELS / name, monkeypatch)
    assert inspect(MODELS / name, "--headers-only")["quantized_bytes"] is None


@pytest.mark.parametrize("fp8", [False, True])
def test_experts_that_are_not_fp4(fp8, tmp_path, monkeypatch):
    with_one_layer_expanded("gptoss_mxfp4", tmp_path, fp8)
    assert_foretold(tmp_path, monkeypatch)


def test_a_source_with_a_tower_and_a_tied_head(tmp_path, monkeypatch):
    small_model("qwen3_vl_moe", tie_word_embeddings=True).save_pretrained(source := tmp_path / "source")
    quantize_checkpoint(source, tmp_path / "out")
    written = load_file(tmp_path / "out" / "model.safetensors")
    assert inspect(source)["quantized_bytes"] == sum(each.nbytes for each in written.values())
    assert_foretold(source, monkeypatch, quantize="nvfp4")


@pytest.mark.gpu
@pytest.mark.parametrize("name", [MIXED, "gptoss_mxfp4"])
def test_what_is_on_the_card(name):
    memory = inspect(MODELS / name)["memory"]
    assert held(nm.load_model(MODELS / name, "cuda")) == memory["on_gpu"]
    model = nm.load_model(MODELS / name, "cuda", experts_device="cpu")
    assert held(model) - held(model, ".packed.") == memory["offloaded_on_gpu"]


def cached(layer):
    names = "keys", "values", "conv_states", "recurrent_states"
    found = [getattr(layer, name, None) for name in names]
    tensors = (each for value in found for each in (value.values() if isinstance(value, dict) else [value]))
    return sum(each.nbytes for each in tensors if each is not None)


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3", "gpt_oss", "qwen3_next"])
def test_the_cache_is_that_of_a_real_prompt(family, tmp_path):
    small_model(family).save_pretrained(tmp_path)
    size, tokens = inspect(tmp_path, "--headers-only")["memory"]["cache"], 20
    cache = nm.load_model(tmp_path, quantize="nvfp4")(torch.arange(tokens)[None], use_cache=True).past_key_values
    dropped = tokens - (size["window"] - 1) if size["window"] else 0
    grown = size["per_1000_tokens"] * tokens - size["windowed_per_1000_tokens"] * dropped
    assert size["fixed"] + grown // 1000 == sum(map(cached, cache.layers))
    assert (size["window"], bool(size["fixed"])) == (8 if family == "gpt_oss" else None, family == "qwen3_next")


def test_a_cache_that_cannot_be_worked_out_is_said_to_be_unknown(monkeypatch):
    monkeypatch.setattr(footprint._NoExperts, "forward", lambda self, x, ids, weights: ids.max().item())
    memory = inspect(MODELS / MODEL)["memory"]
    assert memory["cache"] is None
    assert "does not run without weights" in memory["cache_unknown"]


def test_nothing_is_downloaded_but_headers(hub):  # noqa: F811
    assert inspect(REPO)["memory"] == inspect(MODELS / MODEL)["memory"]
    assert not [name for name in hub.downloaded if name.endswith(".safetensors")]
