import json
import shutil
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file

import nibblemoe as nm

pytest.importorskip("transformers")

from nibblemoe.calibration import experts
from nibblemoe.calibration.streamed import StreamedModel
from tests.calibration.builders import calibrate, files_of, interrupt, windows_of
from tests.checkpoint.builders import MODELS, editing_json
from tests.checkpoint.export.test_convert import dialects

BLOCK = "model.layers.0.block_sparse_moe"


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def same(first, second):
    return torch.equal(*(each.flatten().view(torch.uint8) for each in (first, second)))


@contextmanager
def changed(tiny, folder):
    shutil.copytree(tiny.original, folder)
    tensors = {name: tensor.clone() for name, tensor in tensors_of(folder).items()}
    yield tensors
    save_file(tensors, folder / "model.safetensors")


def calls_of(module, model, windows):
    calls = []
    with torch.no_grad(), module.register_forward_hook(lambda module, inputs, y: calls.append((inputs, y))):
        model(windows)
    return calls[0]


@dialects
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_only_codes_and_block_scales_differ_from_an_uncalibrated_export(format, dialect, tiny, text, tmp_path):
    options = {"dialect": dialect, "attention": True, "keep": ["*.layers.1.self_attn.o_proj"]}
    calibrate(tiny.original, tmp_path / "ours", text, format, **options)
    nm.quantize_checkpoint(tiny.original, tmp_path / "plain", format, method="search", **options)
    ours, plain = tensors_of(tmp_path / "ours"), tensors_of(tmp_path / "plain")
    assert {name: (t.dtype, t.shape) for name, t in ours.items()} == {n: (t.dtype, t.shape) for n, t in plain.items()}
    differing = {name for name in ours if not same(ours[name], plain[name]) and not name.endswith("weight_scale")}
    assert differing == {n for n, t in ours.items() if t.dtype == torch.uint8 and not n.endswith("weight_scale")}
    assert (tmp_path / "ours/config.json").read_text() == (tmp_path / "plain/config.json").read_text()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ours", "plain"]


def test_the_reported_errors_are_those_of_the_files_and_repeat(tiny, text, device, tmp_path, monkeypatch):
    monkeypatch.setitem(experts._ROWS, device, 300)
    monkeypatch.setattr(experts, "_CPU_BYTES", 3 * 4 * experts._COPIES * 128**2)
    monkeypatch.setattr("nibblemoe.calibration.job._BATCH_TOKENS", {"cpu": 1536})
    options = {"attention": True, "activation_scales": True, "device": device}
    report = calibrate(tiny.original, tmp_path / "ours", text, **options)
    nm.quantize_checkpoint(tiny.original, tmp_path / "plain", attention=True)
    parts, windows = {part.module: part for part in report.parts}, windows_of(tiny.original, text, tiny.tokenizer)
    assert (report.tokens, len(parts), report.unreached) == (2048, 10, [])
    models = [nm.load_model(tmp_path / name, dtype=torch.float32) for name in ("ours", "plain")]
    for path in "model.layers.1.mlp.experts", "model.layers.1.self_attn.k_proj":
        inputs, exact = calls_of(tiny.model.get_submodule(path), tiny.model, windows)
        part, exact = parts[path.replace("mlp", "block_sparse_moe")], exact.flatten(0, -2)[31::32]
        outputs = (model.get_submodule(path)(*inputs).flatten(0, -2)[31::32] for model in models)
        errors = [((y - exact).norm() / exact.norm()).item() for y in outputs]
        assert [part.error, part.nearest_error] == pytest.approx(errors, rel=1e-3)
        assert part.error < 0.9 * part.nearest_error
    interrupt(1, tiny.original, tmp_path / "again", text, **options)
    assert calibrate(tiny.original, tmp_path / "again", text, **options).parts == report.parts
    assert files_of(tmp_path / "again") == files_of(tmp_path / "ours")


def test_an_expert_that_saw_no_token_is_as_search_leaves_it(tiny, tmp_path):
    (text := tmp_path / "one word.txt").write_text("w7 " * 600)
    report = calibrate(tiny.original, tmp_path / "ours", text, activation_scales=True)
    nm.quantize_checkpoint(tiny.original, tmp_path / "plain", method="search")
    ours, plain = tensors_of(tmp_path / "ours"), tensors_of(tmp_path / "plain")
    unseen = [f"{part.module}.{expert}." for part in report.parts for expert, seen in part.rare_experts if not seen]
    names = [name for name in plain if name.startswith(tuple(unseen))]
    assert len(names) == 9 * len(unseen) > 0
    assert all(same(ours[name], plain[name]) for name in names)
    assert all(ours[f"{stem}w2.input_scale"] > 0 for stem in unseen)
    assert all(part.error < part.nearest_error for part in report.parts)


@pytest.mark.parametrize(
    ("dialect", "fixture"), [("modelopt", "modelopt_nvfp4_qwen3_moe"), ("compressed-tensors", "ct_nvfp4_qwen3_moe")]
)
def test_activation_scales_are_written_as_the_exporters_do(dialect, fixture, tiny, text, tmp_path):
    calibrate(tiny.original, out := tmp_path / "out", text, dialect=dialect, attention=True, activation_scales=True)

    def form(folder):
        settings = json.loads((folder / "config.json").read_text())["quantization_config"]
        tensors = (item for file in folder.glob("model*.safetensors") for item in load_file(file).items())
        fields = {(name.rpartition(".")[2], t.dtype, t.shape) for name, t in tensors if "proj.input_" in name}
        return settings.get("quant_algo"), settings["config_groups"]["group_0"]["input_activations"], fields

    (algorithm, activations, fields), theirs = form(out), form(MODELS / fixture)
    assert (algorithm, fields) == (theirs[0], theirs[2])
    assert activations.items() <= theirs[1].items()
    module = tiny.model.model.layers[1].mlp.experts
    inputs, _ = calls_of(module, tiny.model, windows_of(tiny.original, text, tiny.tokenizer))
    ours, fresh = (nm.load_experts(out, 1, precision="w4a4") for _ in range(2))
    fresh.calibrate(*inputs)
    torch.testing.assert_close(ours._up.input_scales, fresh._up.input_scales)
    torch.testing.assert_close(
        ours._down.input_scales, fresh._down.input_scales, rtol=0.2, atol=0
    )  # of rounded weights


def test_an_fp8_source_gives_what_its_values_give(tiny, text, tmp_path):
    with changed(tiny, tmp_path / "fp8") as codes, changed(tiny, tmp_path / "wide") as values:
        for name in [name for name in codes if "proj" in name or ".experts." in name]:
            codes[name] = (codes[name] * 256).to(torch.float8_e4m3fn)
            codes[f"{name}_scale_inv"], values[name] = torch.full((1, 1), 1 / 256), codes[name].float() / 256
    with editing_json(tmp_path / "fp8/config.json") as config:
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    options = {"attention": True, "keep": ["*.o_proj", f"{BLOCK}.experts"]}
    for name in "fp8", "wide":
        assert len(calibrate(tmp_path / name, tmp_path / f"from {name}", text, **options).parts) == 7
    ours, theirs = tensors_of(tmp_path / "from fp8"), tensors_of(tmp_path / "from wide")
    assert ours[f"{BLOCK}.experts.0.w1.weight"].dtype == torch.float8_e4m3fn
    assert all(same(ours[name], theirs[name]) for name in theirs if theirs[name].dtype == torch.uint8)


def test_a_draft_layer_is_searched_and_named_and_can_have_no_activation_scales(tiny, text, tmp_path):
    with changed(tiny, source := tmp_path / "source") as tensors:
        tensors |= {name.replace(".1.", ".2.", 1): t.clone() for name, t in tensors.items() if "layers.1." in name}
    with editing_json(source / "config.json") as config:
        config["num_nextn_predict_layers"] = 1
    report = calibrate(source, tmp_path / "out", text)
    assert len(report.unreached) == 12
    assert all(".layers.2." in name for name in report.unreached)
    with pytest.raises(ValueError, match=r"no text runs through model\.layers\.2"):
        calibrate(source, tmp_path / "scaled", text, activation_scales=True, dry_run=True)
    assert not calibrate(source, tmp_path / "scaled", text, activation_scales=True, keep=["*.layers.2"]).unreached


def test_one_layer_is_in_memory_at_a_time_and_a_resumed_run_reads_no_finished_one(tiny, text, tmp_path, monkeypatch):
    load, held = StreamedModel.load, []

    def watched(self, layer):
        load(self, layer)
        held.append({self.layer_of(name) or name for name, each in self.model.named_parameters() if not each.is_meta})

    monkeypatch.setattr(StreamedModel, "load", watched)
    interrupt(1, tiny.original, tmp_path / "out", text)
    assert [path.name for path in tmp_path.iterdir()] == ["out.calibration"]
    assert calibrate(tiny.original, tmp_path / "out", text).resumed_layers == 1
    outer = {"model.embed_tokens.weight", "model.norm.weight"}
    assert held == [outer, outer | {"model.layers.0"}, outer, outer | {"model.layers.1"}]


def test_a_run_that_failed_as_it_wrote_needs_only_to_write(tiny, text, tmp_path):
    def fail(done, total):
        raise OSError("no space")

    calibration, lines = nm.Calibration(text), []
    with pytest.raises(OSError, match="no space"):
        nm.quantize_checkpoint(tiny.original, tmp_path / "out", calibration=calibration, progress=fail)
    report = calibrate(tiny.original, tmp_path / "out", text, progress=lines.append)
    assert (report.resumed_layers, len(report.parts), len(lines)) == (2, 2, 1)


def test_the_layers_of_another_run_are_neither_used_nor_lost(tiny, text, tmp_path):
    source, out = shutil.copytree(tiny.original, tmp_path / "source"), tmp_path / "out"
    interrupt(1, source, out, text)
    for options, what in ({"seed": 1}, "text"), ({"format": "mxfp4"}, "format"), ({"attention": True}, "choice"):
        with pytest.raises(FileExistsError, match=f"differs in its {what}"):
            calibrate(source, out, text, **options)
    (tmp_path / "out.calibration/layer-0/outputs.safetensors").write_bytes(b"cut")
    with pytest.raises(nm.CheckpointError, match=r"outputs\.safetensors: is damaged"):
        calibrate(source, out, text)
    (source / "model.safetensors").touch()
    with pytest.raises(FileExistsError, match="differs in its source"):
        calibrate(source, out, text)
    assert (tmp_path / "out.calibration/layer-0/weights.safetensors").exists()
    (tmp_path / "mine.calibration").mkdir()
    with pytest.raises(FileExistsError, match="is in the way"):
        calibrate(source, tmp_path / "mine", text)


@pytest.mark.parametrize(
    ("name", "value", "saying"),
    [
        (f"{BLOCK}.experts.2.w3.weight", torch.nan, r"experts\.2\.w3\.weight: cannot be quantised"),
        ("model.layers.0.self_attn.q_proj.weight", torch.inf, r"q_proj\.weight: holds NaN or inf"),
        ("model.layers.0.post_attention_layernorm.weight", 1e20, "experts: meets values of"),
    ],
)
def test_a_weight_that_spoils_the_run_is_named(name, value, saying, tiny, text, tmp_path):
    with changed(tiny, tmp_path / "source") as tensors:
        tensors[name][0] = value
    with pytest.raises(ValueError, match=saying):
        calibrate(tmp_path / "source", tmp_path / "out", text)
    assert not list(tmp_path.glob("out*"))


def test_a_family_that_transformers_cannot_run_is_refused_by_name_before_its_shards_are_opened(tiny, text, tmp_path):
    (source := shutil.copytree(tiny.original, tmp_path / "source")).joinpath("model.safetensors").write_bytes(b"")
    with editing_json(source / "config.json") as config:
        config |= {"model_type": "minicpm", "architectures": ["MiniCPMMoeForCausalLM"]}
    with pytest.raises(nm.CheckpointError, match="minicpm can be quantised only without calibration"):
        calibrate(source, tmp_path / "out", text)


def test_its_own_text_follows_the_seed_and_is_written_once(tiny, device, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("nibblemoe.calibration.own_text._WINDOW", 32)
    options, lines = {"tokens": 512, "device": device}, []
    report = calibrate(tiny.original, tmp_path / "first", "self", **options)
    assert (report.text, report.tokens) == ("self", 512)
    assert all(part.error < part.nearest_error for part in report.parts)
    interrupt(1, tiny.original, tmp_path / "again", "self", **options)
    calibrate(tiny.original, tmp_path / "again", "self", progress=lines.append, **options)
    assert [line.split()[0] for line in lines] == ["Resuming", "Calibrated"]
    calibrate(tiny.original, tmp_path / "other", "self", seed=1, progress=lines.append, **options)
    assert sum(line.startswith("Writing its own text") for line in lines) > 4
    assert "which is slower" not in caplog.text
    assert files_of(tmp_path / "first") == files_of(tmp_path / "again") != files_of(tmp_path / "other")
