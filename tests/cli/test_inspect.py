import json

import pytest
import torch
import typer
from typer.testing import CliRunner

from nibblemoe.cli.inspect import inspect
from tests.checkpoint.builders import (
    ENCODINGS,
    MODELS,
    config_for,
    copy_model,
    editing_tensors,
    per_expert,
    quantized,
    random_stacks,
    write,
)

app = typer.Typer()
app.command()(inspect)


def run(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def words(text):
    return " ".join(text.split())


@pytest.mark.parametrize("model", sorted(path.name for path in MODELS.iterdir()))
def test_exported_checkpoints_have_no_problems(model):
    result = run(MODELS / model, "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"], report["problems"]) == (0, True, [])
    dialect = {"ct": "compressed-tensors", "gptoss": "gpt-oss", "modelopt": "ModelOpt"}[model.split("_")[0]]
    format = "mxfp4" if "mxfp4" in model else "nvfp4"
    assert {(one["dialect"], one["format"], one["scales_checked"]) for one in report["layers"]} == {
        (dialect, format, True)
    }


def test_json_gives_sizes_and_the_function():
    report = json.loads(run(MODELS / "gptoss_mxfp4", "--json").stdout)
    assert [report[key] for key in ("model_type", "activation", "limit", "alpha")] == [
        "gpt_oss",
        "swiglu_oai",
        7,
        1.702,
    ]
    stored = 8 * (3 * 128 * 96 * 17 // 32 + 2 * (2 * 96 + 128))  # 4.25 bits a weight, and bf16 biases
    keys = "layer", "experts", "hidden_size", "inner_size", "bytes"
    assert [[layer[key] for key in keys] for layer in report["layers"]] == [[n, 8, 128, 96, stored] for n in (0, 1)]


def test_text_groups_the_layers_that_are_alike(tmp_path):
    stacks, tensors = random_stacks(), {}
    for layer in 0, 1, 2, 10:
        tensors |= per_expert(quantized(stacks, "nvfp4"), ENCODINGS["ct_nvfp4"], f"model.layers.{layer}.mlp")
    tensors |= per_expert(stacks, lambda w: {"weight": w}, "model.layers.3.mlp")
    scale = torch.tensor(1.0)
    tensors |= per_expert(stacks, lambda w: {"weight": w.to(torch.float8_e4m3fn), "scale": scale}, "model.layers.4.mlp")
    result = run(write(tmp_path, tensors, config_for(stacks, "deepseek_v4")))
    assert result.exit_code == 0
    for expected in (
        "silu, gated, clamped at 10, routing weight on the output",
        "0-2, 10 compressed-tensors nvfp4 3 64 32 10.4 kB ok",
        "3 unquantised bf16 3 64 32 36.9 kB ok",
        "4 FP8 fp8 3 64 32 18.5 kB ok",
        'become FP4 with quantize="nvfp4"',
        "No problems found.",
    ):
        assert expected in words(result.stdout)


def test_problems_of_every_file_and_layer_are_listed(tmp_path):
    folder = copy_model("modelopt_nvfp4_qwen3_moe", tmp_path)
    (folder / "model-00003-of-00003.safetensors").unlink()
    with editing_tensors(folder / "model-00001-of-00003.safetensors") as tensors:
        tensors["model.layers.0.mlp.experts.0.up_proj.weight_scale_2"].fill_(torch.nan)
    result = run(folder)
    shard, scale = result.stderr.splitlines()
    assert result.exit_code == 1
    assert "model-00003-of-00003.safetensors" in shard
    assert "experts.0.up_proj.weight_scale_2: the global scale is nan" in scale
    assert "No problems" not in result.stdout

    result = run(folder, "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"], len(report["problems"])) == (1, False, 2)
    assert [layer["ok"] for layer in report["layers"]] == [False, False]


def test_an_unknown_family_still_shows_its_dialect(tmp_path):
    weights = quantized(random_stacks(), "mxfp4")
    result = run(write(tmp_path, per_expert(weights, ENCODINGS["deepseek_mxfp4"]), {"model_type": "new_moe"}))
    assert result.exit_code == 1
    assert "0 DeepSeek-V4 mxfp4" in words(result.stdout)
    assert "'new_moe' is not a known" in result.stderr


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("model.layers.0.mlp.up_proj.weight", "no layer has routed experts"),
        ("model.layers.0.mlp.experts.0.up_proj.weight", "gate_proj.weight: is missing"),
        ("model.layers.0.mlp.experts.\n\x1b[2J", r"experts.\n\x1b[2J: unknown expert tensor"),
    ],
)
def test_a_checkpoint_with_nothing_to_load_gives_one_line(name, cause, tmp_path):
    result = run(write(tmp_path, {name: torch.ones(4, 16).to(torch.float8_e4m3fn)}, {"model_type": "mixtral"}))
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 1
    assert cause in line


def test_help_has_an_example():
    assert "Example: nibblemoe inspect" in words(run("--help").stdout)
