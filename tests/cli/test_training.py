"""The recipes of docs/training.md, on a small model."""

import os
import runpy
import shlex
import shutil
import sys

import peft
import pytest
import torch
import transformers

import nibblemoe as nm
from tests.cli.recipes import DOCS, recipe
from tests.cli.test_main import run

PAGE = "training.md"
TOKENS = torch.randint(6, 96, (8, 12), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def folders(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny.quantized, "granite-nvfp4")
    shutil.copytree(tiny.original, "model")


def follow(word):
    names = {"nm": nm, "dataset": [{"input_ids": row, "labels": row} for row in TOKENS] * 4}
    exec(recipe("python", word, PAGE), names)
    return names["model"].eval().cpu()


def loss(model):
    return model(input_ids=TOKENS, labels=TOKENS).loss.item()


def test_fine_tuning_and_each_use_of_the_result(capsys):
    before, trained = loss(nm.load_model("granite-nvfp4")), follow("Trainer(")
    assert loss(trained) < before - 0.1
    assert all(each.any() for name, each in trained.named_parameters() if "lora_B" in name)
    assert loss(follow("is_trainable")) == loss(trained)
    assert loss(follow("adapter=")) == pytest.approx(loss(trained), abs=0.02)  # whose adapter is float32

    capsys.readouterr()
    generate = shlex.split(recipe("sh", "generate", PAGE))[1:]
    with_adapter, without = run(capsys, *generate), run(capsys, *generate[:3], *generate[5:])
    assert (with_adapter[0], without[0]) == (0, 0)
    assert with_adapter[1] != without[1]

    assert run(capsys, *shlex.split(recipe("sh", "quantize", PAGE))[1:])[0] == 0
    plain = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained("model"), "granite-lora")
    assert max(loss(plain), loss(nm.load_model("model-tuned-nvfp4"))) < before - 0.05


def test_the_example(capsys, monkeypatch):
    _, script, *arguments = shlex.split(recipe("sh", "finetune.py", PAGE))
    monkeypatch.setattr(sys, "argv", [script, *arguments, "--steps", "2", "--length", "8"])
    runpy.run_path(str(DOCS.parent / script), run_name="__main__")
    *_, losses, difference = (line.split() for line in capsys.readouterr().out.splitlines())
    assert float(losses[4]) < float(losses[2])
    assert float(difference[-1]) < (0.2 if torch.cuda.is_available() else 1e-4)


@pytest.mark.skipif(os.environ.get("NIBBLEMOE_ADAPTERS") != "all", reason="is for `make test-adapters`")
def test_the_benchmark_and_the_same_run_on_dequantised_weights(capsys):
    from benchmarks.train import __main__ as benchmark
    from examples import finetune

    benchmark.main(["--tiny"])
    assert [line.split()[0].strip(",:") for line in capsys.readouterr().out.splitlines()[1:]] == [
        *["layer"] * 2, *["step"] * 3, *["decode"] * 3,
    ]  # fmt: skip
    words = transformers.AutoTokenizer.from_pretrained("granite-nvfp4")
    ours, theirs = (
        nm.load_model("granite-nvfp4", finetune.DEVICE, finetune.DTYPE),
        benchmark.quality.dequantized("granite-nvfp4"),
    )
    runs = (ours, nm.prepare_lora(ours, finetune.LORA)), (theirs, finetune.LORA)
    found, expected = (finetune.finetune(*each, words, 4, 8)[1:] for each in runs)
    assert found == pytest.approx(expected, rel=1e-3)
