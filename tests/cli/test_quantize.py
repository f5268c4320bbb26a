import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import nibblemoe as nm
from nibblemoe.checkpoint.export import convert
from nibblemoe.checkpoint.io.safetensors import SINGLE
from nibblemoe.checkpoint.models.families import FAMILIES
from tests.checkpoint.builders import MODELS, assert_computes, copy_model, editing_json, random_stacks, write
from tests.checkpoint.export.test_convert import plain_source, rounded_together
from tests.cli.test_main import run

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")


@pytest.fixture
def source(tmp_path):
    """The folder above it is otherwise empty, and no test may change it."""
    folder = plain_source(tmp_path / "source", shards=2)
    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}
    yield folder
    assert {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()} == before


def quantize(capsys, *arguments):
    return run(capsys, "quantize", *map(str, arguments), "--device", "cpu")


def assert_refused(capsys, source, dest, *options, saying, status=1):
    before = sorted(dest.parent.iterdir())
    got, out, err = quantize(capsys, source, dest, *options)
    errors = [line for line in err.splitlines() if not line.startswith("Quantising")]
    assert (got, out, len(errors)) == (status, "", 1)
    assert saying in errors[0]
    assert sorted(dest.parent.iterdir()) == before


def after_the_first_shard(monkeypatch, action):
    write_shard = convert.write_shard
    monkeypatch.setattr(convert, "write_shard", lambda *arguments: (write_shard(*arguments), action()))


def test_the_default_is_modelopt_nvfp4_by_search(capsys, source, tmp_path):
    status, out, err = quantize(capsys, source, tmp_path / "out")
    assert status == 0
    assert "ModelOpt NVFP4 by search" in out
    assert "nibblemoe loads it, and so does vLLM" in out
    assert "Plain transformers gets it wrong" in out
    assert err.endswith("Quantising 100%\n")
    assert_computes(nm.load_experts(tmp_path / "out", 0), rounded_together(random_stacks(), "nvfp4", "search"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "source"]


def test_options_and_json(capsys, source, tmp_path):
    options = "--format", "MXFP4", "--dialect", "compressed-tensors", "--method", "nearest", "--attention", "--json"
    summary = json.loads(quantize(capsys, source, tmp_path / "out", *options)[1])
    assert (summary["dialect"], summary["dense_modules"]) == ("compressed-tensors", {"attention": 0})
    assert_computes(nm.load_experts(tmp_path / "out", 0), rounded_together(random_stacks(), "mxfp4"))


def test_what_vllm_refuses_is_written_with_a_warning(capsys, source, tmp_path):
    status, out, err = quantize(capsys, source, tmp_path / "a", "--format", "mxfp4", "--method", "nearest")
    assert status == 0
    assert "vLLM does not" in out
    assert "warning: vLLM 0.35 does not load MXFP4 in ModelOpt's dialect" in err
    options = "--format", "mxfp4", "--dialect", "compressed-tensors", "--method", "nearest"
    assert "warning" not in quantize(capsys, source, tmp_path / "b", *options)[2]


def test_a_terminal_gets_a_bar(capsys, source, tmp_path, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "━" in quantize(capsys, source, tmp_path / "out")[2]


@pytest.mark.parametrize("option", ["--format", "--dialect", "--method"])
def test_an_unknown_choice(capsys, source, tmp_path, option):
    assert_refused(capsys, source, tmp_path / "out", option, "best", saying=option, status=2)


@pytest.mark.parametrize("make", [Path.mkdir, Path.touch, lambda path: path.symlink_to("nowhere")])
def test_an_existing_destination_is_refused(capsys, source, tmp_path, make):
    make(tmp_path / "out")
    assert_refused(capsys, source, tmp_path / "out", saying="already exists")


def test_a_destination_that_appears_meanwhile_is_left_alone(capsys, source, tmp_path, monkeypatch):
    after_the_first_shard(monkeypatch, lambda: (tmp_path / "out").mkdir(exist_ok=True))
    assert "taken that name" in quantize(capsys, source, tmp_path / "out")[2]
    assert [path.name for path in tmp_path.glob("out*")] == ["out"]
    assert list((tmp_path / "out").iterdir()) == []


def test_a_destination_in_the_source_is_refused(capsys, source, tmp_path):
    (tmp_path / "link").symlink_to(source)
    assert_refused(capsys, source, source, saying="already exists")
    assert_refused(capsys, source, tmp_path / "link" / "out", saying="inside the source")


@pytest.mark.parametrize("fixture", ["gptoss_mxfp4", "ct_nvfp4_granitemoe", "modelopt_nvfp4_llama4"])
def test_a_quantised_source_is_refused_whether_or_not_it_says_so(capsys, tmp_path, fixture):
    assert_refused(capsys, MODELS / fixture, tmp_path / "out", saying="already quantised")
    folder = copy_model(fixture, tmp_path)
    (folder / "hf_quant_config.json").unlink(missing_ok=True)
    with editing_json(folder / "config.json") as config:
        del config["quantization_config"]
    assert_refused(capsys, folder, tmp_path / "out", saying="already quantised")


def test_a_source_without_experts(capsys, tmp_path):
    folder = write(tmp_path / "dense", {"lm_head.weight": torch.ones(4, 32)}, {"model_type": "qwen3_moe"})
    assert_refused(capsys, folder, tmp_path / "out", saying="no layer has routed experts")


def test_transformers_describes_a_family_that_is_not_in_our_table(capsys, tiny, tmp_path, monkeypatch):
    monkeypatch.delitem(FAMILIES, "mixtral")
    assert quantize(capsys, tiny.original, tmp_path / "out", "--method", "nearest")[0] == 0
    assert (tmp_path / "out" / SINGLE).read_bytes() == (tiny.quantized / SINGLE).read_bytes()
    for model_type, cause in ("llama", "LlamaForCausalLM has no routed experts"), ("novel", "not a known mixture"):
        folder = write(tmp_path / model_type, {}, {"model_type": model_type, "num_hidden_layers": 1})
        assert_refused(capsys, folder, tmp_path / "other", saying=cause)


def test_experts_that_are_not_in_whole_blocks(capsys, tmp_path):
    folder = plain_source(tmp_path / "ragged", random_stacks(inner=48))
    assert_refused(capsys, folder, tmp_path / "out", "--format", "mxfp4", saying="I=48 must be multiples of 32")


def test_a_truncated_source(capsys, tmp_path):
    folder = plain_source(tmp_path / "cut", shards=2)
    os.truncate(folder / "model-00002-of-00002.safetensors", 5000)
    assert_refused(capsys, folder, tmp_path / "out", saying="truncated")


def test_a_weight_that_is_not_finite_is_named(capsys, tmp_path):
    stacks = random_stacks()
    stacks["up"][2, 3, 4] = torch.nan
    folder = plain_source(tmp_path / "nan", stacks)
    assert_refused(
        capsys, folder, tmp_path / "out", saying="experts.2.up_proj.weight: cannot be quantised: it holds NaN"
    )


def test_too_little_space_is_seen_beforehand(capsys, source, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert_refused(capsys, source, tmp_path / "out", saying="and its disk has 1.0 kB left")


@posix
def test_a_disk_that_fills_up_leaves_nothing(capsys, source, tmp_path):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        assert_refused(capsys, source, tmp_path / "out", saying="out: was not written: File too large")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_leaves_nothing(capsys, source, tmp_path, monkeypatch, name):
    number = getattr(signal, name)
    usual = signal.default_int_handler if name == "SIGINT" else signal.SIG_DFL
    inherited = signal.signal(number, usual)
    after_the_first_shard(monkeypatch, lambda: signal.raise_signal(number))
    assert_refused(capsys, source, tmp_path / "out", saying="interrupted", status=130)
    assert signal.signal(number, inherited) == usual


@posix
def test_a_signal_whose_exception_is_swallowed_still_counts(capsys, source, tmp_path, monkeypatch):
    def swallow():
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)

    after_the_first_shard(monkeypatch, swallow)
    assert_refused(capsys, source, tmp_path / "out", saying="interrupted", status=130)


def test_sudden_death_leaves_nothing_like_a_checkpoint(capsys, source, tmp_path):
    code = f"""
import os
import re
from nibblemoe.checkpoint.models.families import FAMILIES
from nibblemoe.checkpoint.io.safetensors import SINGLE
from nibblemoe.checkpoint.export import quantize_checkpoint
die_at_the_end = lambda done, total: done < total or os._exit(9)
quantize_checkpoint({str(source)!r}, {str(tmp_path / "out")!r}, progress=die_at_the_end)
"""
    environment = os.environ | {"PYTHONPATH": str(Path(nm.__file__).parents[1])}
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == 9
    (left,) = tmp_path.glob("out*")
    assert left.name.startswith("out.partial-")
    assert {path.suffix for path in left.iterdir()} == {".partial"}
    assert quantize(capsys, source, tmp_path / "out")[0] == 0


def test_a_calibration_gives_each_layers_error_and_the_rare_experts(capsys, tiny, tmp_path):
    (text := tmp_path / "text.txt").write_text("w7 " * 1100)
    arguments = tiny.original, tmp_path / "out", "--calibration", text, "--calibration-tokens", 512, "--seed", 3
    status, out, _ = quantize(capsys, *arguments, "--dry-run")
    assert (status, list(tmp_path.iterdir())) == (0, [text])
    assert f"Would calibrate on 512 tokens of {text}." in out
    status, out, err = quantize(capsys, *arguments, "--activation-scales")
    assert status == 0
    assert "Calibrated 2 of 2 layers; 0:00:00 left" in err
    assert all(each in out for each in ("NVFP4 by gptq", "with activation scales", "experts saw no token"))
    assert len(re.findall(r"layers\.\d\.block_sparse_moe\.experts +[\d.]+% +[\d.]+% +\d \(\d+\)", out)) == 2


def test_a_calibration_takes_another_tokenizer_and_reports_in_json(capsys, tiny, tmp_path):
    source = shutil.copytree(tiny.original, tmp_path / "source", ignore=shutil.ignore_patterns("tokenizer*"))
    (text := tmp_path / "text.txt").write_text("w7 w8 " * 300)
    assert_refused(capsys, source, tmp_path / "out", "--calibration", text, saying="name one with --tokenizer")
    _, out, _ = quantize(
        capsys, source, tmp_path / "out", "--calibration", text, "--tokenizer", tiny.original, "--json"
    )
    assert [part["error"] < part["nearest_error"] for part in json.loads(out)["calibration"]["parts"]] == [True, True]


@pytest.mark.parametrize(
    ("options", "saying", "status"),
    [
        ("--activation-scales", "needs --calibration", 2),
        ("--seed 0", "needs --calibration", 2),
        ("--calibration self --calibration-tokens 511", "512", 2),
        ("--calibration self --method nearest", "cannot be combined with method 'nearest'", 1),
        ("--calibration self --activation-scales --format mxfp4", "activation scales are for nvfp4", 1),
    ],
)
def test_options_that_do_not_go_together(options, saying, status, capsys, source, tmp_path):
    assert_refused(capsys, source, tmp_path / "out", *options.split(), saying=saying, status=status)
