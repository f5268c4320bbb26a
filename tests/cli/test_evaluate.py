import json
import os
import shutil
import tempfile
from functools import partial

import pytest
import torch
from torch.nn import functional

from nibblemoe.cli import models
from nibblemoe.integrations import load_model
from tests.checkpoint.builders import editing_tensors
from tests.cli.test_main import run

EXACTLY = "--device", "cpu", "--dtype", "fp32"
NUMBERS = torch.randint(90, (200,), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(f"w{number}" for number in NUMBERS.tolist()))
    return tmp_path / "text.txt"


def evaluate(capsys, model, text, *arguments):
    return run(capsys, "eval", str(model), "--text", str(text), *map(str, arguments))


def results(capsys, *arguments):
    status, out, err = evaluate(capsys, *arguments, "--json")
    assert status == 0, err
    return json.loads(out)


@torch.no_grad()
def test_the_figures_are_those_of_the_definitions(capsys, tiny, text):
    options = "--context", 81, "--max-tokens", 160, "--precision", "w4a16,w4a4", *EXACTLY
    got = results(capsys, tiny.quantized, text, "--baseline", tiny.original, *options)
    windows = functional.pad(NUMBERS[:160].view(2, 80) + 6, (1, 0))  # each starts with <s>
    baseline = tiny.model(windows, labels=windows)
    assert (got["tokens"], got["windows"]) == (162, 2)
    assert got["baseline_perplexity"] == pytest.approx(baseline.loss.exp().item(), rel=1e-4)
    for row, precision in zip(got["rows"], ["w4a16", "w4a4"], strict=True):
        model = load_model(tiny.quantized, dtype=torch.float32, precision=precision)
        logits = torch.cat([model(window[None]).logits for window in windows])
        log_q, log_p = logits.log_softmax(-1), baseline.logits.log_softmax(-1)
        expected = {
            "perplexity": functional.cross_entropy(logits[:, :-1].mT, windows[:, 1:]).exp().item(),
            "kl_divergence": functional.kl_div(log_q, log_p, reduction="sum", log_target=True).item() / 162,
            "top1_agreement": (log_q.argmax(-1) == log_p.argmax(-1)).float().mean().item(),
        }
        assert row.pop("precision") == precision
        assert row == pytest.approx(expected, rel=1e-4)
    assert 0 < got["rows"][0]["kl_divergence"] < got["rows"][1]["kl_divergence"]


def test_a_model_agrees_with_itself(capsys, tiny, text, device):
    got = results(capsys, tiny.quantized, text, "--baseline", tiny.quantized, "--device", device)
    (row,) = got["rows"]
    assert (row["perplexity"], row["kl_divergence"], row["top1_agreement"]) == (got["baseline_perplexity"], 0, 1)


def test_the_table_has_a_row_for_each_precision(capsys, tiny, text, device):
    options = "--baseline", tiny.original, "--precision", "w4a16", "--precision", "w4a8,w4a4", "--device", device
    status, out, _ = evaluate(capsys, tiny.quantized, text, *options)
    rows = [line.split() for line in out.splitlines()[-4:]]
    assert status == 0
    assert [(row[0], len(row)) for row in rows] == [("baseline", 2), ("w4a16", 4), ("w4a8", 4), ("w4a4", 4)]


def test_without_a_baseline_there_is_only_perplexity(capsys, tiny, text):
    got = results(capsys, tiny.quantized, text, "--context", 64)
    assert (got["tokens"], got["windows"], got["baseline_perplexity"]) == (204, 4, None)
    assert (got["rows"][0]["kl_divergence"], got["rows"][0]["top1_agreement"]) == (None, None)


@pytest.mark.parametrize(("content", "named"), [(None, "does not exist"), (b" \n", "too few"), (b"w1 \xff", "UTF-8")])
def test_an_unusable_text_is_one_line(capsys, tiny, tmp_path, content, named):
    if content is not None:
        (tmp_path / "bad.txt").write_bytes(content)
    status, out, err = evaluate(capsys, tiny.quantized, tmp_path / "bad.txt")
    assert (bool(status), out, err.count("\n")) == (True, "", 1)
    assert named in err


def test_a_baseline_is_never_completed_with_random_weights(capsys, tiny, text, tmp_path):
    folder = shutil.copytree(tiny.original, tmp_path / "baseline")
    with editing_tensors(folder / "model.safetensors") as tensors:
        del tensors["model.norm.weight"]
    status, _, err = evaluate(capsys, tiny.quantized, text, "--baseline", folder)
    assert (status, err) == (1, f"error: {folder}: has no weights for model.norm.weight\n")


def test_a_baselines_nan_is_named(capsys, tiny, text, tmp_path):
    folder = shutil.copytree(tiny.original, tmp_path / "baseline")
    with editing_tensors(folder / "model.safetensors") as tensors:
        tensors["model.norm.weight"][3] = torch.nan
    status, _, err = evaluate(capsys, tiny.quantized, text, "--baseline", folder)
    assert (status, err) == (1, f"error: {folder}: has NaN in model.norm.weight\n")


def test_a_baselines_configs_may_have_byte_order_marks(capsys, tiny, text, tmp_path):
    folder = shutil.copytree(tiny.original, tmp_path / "baseline")
    for file in folder / "config.json", folder / "generation_config.json":
        file.write_text(file.read_text(), "utf-8-sig")
    marked, plain = (results(capsys, tiny.quantized, text, "--baseline", each) for each in (folder, tiny.original))
    assert marked["baseline_perplexity"] == plain["baseline_perplexity"]


def test_no_window_is_longer_than_either_models_positions(capsys, tiny, short, text):
    for whose, arguments in {"model": [short, text], "baseline": [tiny.quantized, text, "--baseline", short]}.items():
        status, _, err = evaluate(capsys, *arguments, "--context", 13)
        assert (status, err.count("\n"), f"the {whose} has 12 positions" in err) == (2, 1, True)
    assert results(capsys, short, text, "--max-tokens", 33)["windows"] == 3


def test_the_rest_of_a_long_text_is_not_read(capsys, tiny, text):
    expected = results(capsys, tiny.quantized, text, "--max-tokens", 100)
    text.write_bytes(text.read_bytes() + b" w1" * 10**5 + b"\xff")
    assert results(capsys, tiny.quantized, text, "--max-tokens", 100) == expected


def test_the_baselines_logits_have_no_name_that_a_kill_could_leave(capsys, tiny, text, tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    seen, load = [], models.Subject.load
    monkeypatch.setattr(models.Subject, "load", lambda *given: seen.append(list(folder.iterdir())) or load(*given))
    assert results(capsys, tiny.quantized, text, "--baseline", tiny.original)["rows"][0]["kl_divergence"] > 0
    assert seen == [[]]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_one_line(capsys, tiny, text, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", partial(open, "/dev/full", "r+b"))
    status, _, err = evaluate(capsys, tiny.quantized, text, "--baseline", tiny.original, "--max-tokens", 2)
    assert (status, err.count("\n"), "set TMPDIR" in err) == (1, 1, True)


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_perplexity_that_overflows_is_one_line(capsys, short, text, options):
    with editing_tensors(short / "model.safetensors") as tensors:
        tensors["lm_head.weight"] *= 1e4
    status, out, err = evaluate(capsys, short, text, "--context", 12, "--max-tokens", 11, *options)
    assert (status, out) == (1, "")
    assert err.splitlines()[-1].startswith("error: the perplexity overflows")
