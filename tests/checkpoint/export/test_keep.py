"""`keep` and `dry_run`."""

import json
from dataclasses import replace
from fnmatch import fnmatch

import pytest
import torch

import nibblemoe as nm
from nibblemoe.checkpoint.export import quantize_checkpoint
from nibblemoe.checkpoint.report import inspect_checkpoint
from tests.checkpoint.builders import config_for, per_expert, random_stacks, write
from tests.checkpoint.export.test_convert import dialects, plain_source, tensors_of
from tests.checkpoint.export.test_fp8 import Q, fp8, fp8_source
from tests.checkpoint.io.test_hub import REPO, hub  # noqa: F401


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def layers(folder, encode=lambda w: {"weight": w}, **config):
    torch.manual_seed(0)
    stacks, tensors = random_stacks(), {}
    for layer in 0, 1, 10:
        tensors |= per_expert(stacks, encode, f"model.layers.{layer}.mlp")
        tensors |= {f"model.layers.{layer}.self_attn.{name}_proj.weight": torch.randn(8, 64) for name in "qkvo"}
    return write(folder, tensors, config_for(stacks, **config))


@dialects
@pytest.mark.parametrize("pattern", ["model.layers.1", "*.layers.1.*", "*layers.1.[ms]*"])
def test_a_layer_is_copied_and_declared_as_ignored(pattern, dialect, tmp_path):
    source, out = layers(tmp_path / "source"), tmp_path / "out"
    quantize_checkpoint(source, out, dialect=dialect, attention=True, keep=[pattern, "*.0.self_attn.k_proj"])
    before, after, ignored = tensors_of(source), tensors_of(out), settings_of(out)["ignore"]
    for name, tensor in before.items():
        module = name.removesuffix(".weight")
        kept = ".layers.1." in name or fnmatch(name, "*.0.self_attn.[qkv]_proj.*")  # which engines multiply by at once
        assert (f"{module}.weight_scale" not in after) == kept
        assert any(fnmatch(module, each) for each in ignored) == kept
        assert not kept or after[name].equal(tensor)


@dialects
@pytest.mark.parametrize(
    ("fixture", "format"),
    [
        ("gptoss_mxfp4", "mxfp4"),
        ("modelopt_nvfp4_llama4", "nvfp4"),
        ("modelopt_nvfp4_mixtral", "nvfp4"),
        ("ct_nvfp4_granitemoe", "nvfp4"),
    ],
)
def test_a_model_with_a_kept_layer_loads_and_keeps_its_logits(fixture, format, dialect, tmp_path):
    pytest.importorskip("transformers")
    from tests.checkpoint.export.test_layouts import TOKENS, original

    model, out = original(fixture, tmp_path / "source"), tmp_path / "out"
    summary = quantize_checkpoint(tmp_path / "source", out, format, dialect=dialect, keep=["*.layers.0"])
    assert [layer.format for layer in inspect_checkpoint(out).layers] == ["bf16", format]
    got = nm.load_model(out, dtype=torch.float32)(TOKENS).logits
    torch.testing.assert_close(got, model(TOKENS).logits, rtol=1e-4, atol=1e-4)
    settings, (kept,) = settings_of(out), summary.spared_modules
    inside = [name.rpartition(".")[0] for name in tensors_of(out) if name.startswith(kept)]
    ignored = settings.get("ignore") or settings["modules_to_not_convert"]
    assert {any(fnmatch(module, each) for each in ignored) for module in inside} == {True}


@dialects
def test_fp8_experts_stay_fp8_and_are_declared(dialect, tmp_path):
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    source = layers(tmp_path / "source", lambda w: fp8(w.shape, (128, 128))[0], quantization_config=settings)
    quantize_checkpoint(source, out := tmp_path / "out", dialect=dialect, keep=["*.1.mlp.experts"])
    before, after, container = tensors_of(source), tensors_of(out), "model.layers.1.mlp.experts"
    kept = nm.load_experts(out, 1).expert(2)["down"].weight
    stored = (before[f"{container}.2.down_proj.{field}"].float() for field in ("weight", "weight_scale_inv"))
    assert kept.dequantize().equal(torch.mul(*stored))
    assert after["model.layers.10.mlp.experts.2.down_proj.weight_scale"].dtype == torch.float8_e4m3fn
    if dialect == "modelopt":
        assert settings_of(out)["quantized_layers"][container]["quant_algo"] == "FP8_PB_WO"
    else:
        assert f"{container}.2.down_proj" in settings_of(out)["config_groups"]["group_0"]["targets"]


def test_fused_fp8_experts_are_refused(tmp_path):
    tensors = {}
    for layer in 0, 1:
        for name, shape in ("gate_up_proj", (3, 64, 64)), ("down_proj", (3, 64, 32)):
            tensors[stem := f"model.layers.{layer}.mlp.experts.{name}"] = torch.ones(shape).to(torch.float8_e4m3fn)
            tensors[f"{stem}_scale_inv"] = torch.ones(3, 1, 1)
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    source = write(tmp_path / "source", tensors, config_for(random_stacks(), quantization_config=settings))
    with pytest.raises(nm.CheckpointError, match="holds several FP8 matrices"):
        quantize_checkpoint(source, tmp_path / "out", keep=["*.layers.1"])


def test_inspect_foretells_the_size_of_an_fp8_source(tmp_path):
    source = fp8_source(tmp_path / "fp8", dense={Q: (200, 192)})[0]
    quantize_checkpoint(source, out := tmp_path / "out")
    assert inspect_checkpoint(source).quantized_bytes == sum(each.nbytes for each in tensors_of(out).values())


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize(
    ("keep", "cause"),
    [
        (["model.layers.1", "layers.0"], "'layers.0', matches nothing"),
        ([""], "matches nothing"),
        (["*.1.mlp.experts.0"], "to keep them all, give 'model.layers.1.mlp.experts'"),
        (["*.down_proj"], "share one format"),
        (["*.experts"], "none would be quantised"),
        ("model.layers.1", "a list of patterns"),
    ],
)
def test_a_pattern_that_cannot_be_honoured_is_an_error(keep, cause, dry_run, tmp_path):
    with pytest.raises((ValueError, TypeError), match=cause):
        quantize_checkpoint(layers(tmp_path / "source"), tmp_path / "out", keep=keep, dry_run=dry_run)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@dialects
def test_a_dry_run_foretells_the_real_one_and_writes_nothing(dialect, tmp_path):
    arguments = layers(tmp_path / "source"), tmp_path / "out"
    options = {"dialect": dialect, "attention": True, "keep": ["*.10"]}
    foretold = quantize_checkpoint(*arguments, **options, dry_run=True)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
    assert quantize_checkpoint(*arguments, **options) == replace(foretold, dry_run=False)
    assert foretold.bytes == sum(each.nbytes for each in tensors_of(tmp_path / "out").values())


def test_a_dry_run_downloads_no_weights(hub, tmp_path):  # noqa: F811
    source = plain_source(tmp_path / "source", shards=2)
    hub.files = {path.name: path.read_bytes() for path in source.iterdir()}
    foretold = quantize_checkpoint(REPO, tmp_path / "out", dry_run=True)
    assert not [name for name in hub.downloaded if name.endswith(".safetensors")]
    assert foretold.bytes == quantize_checkpoint(source, tmp_path / "out").bytes
