import io
import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.cli.recipes import DOCS, recipe
from tests.cli.test_main import run

pytestmark = pytest.mark.skipif(not shutil.which("sh"), reason="needs a shell")
RECORD = "nibblemoe() { printf '%s\\0' \"$@\" > arguments; cat > input; }\n"


@pytest.fixture
def follow(capsys, tiny, tmp_path, monkeypatch):
    """A shell works out a recipe's arguments and input, and the command then runs here, which spares its imports."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny.quantized, "granite-nvfp4")
    shutil.copytree(tiny.original, "model")

    def follow(word, page="commands.md"):
        subprocess.run(["sh", "-c", RECORD + recipe("sh", word, page)], stdin=subprocess.DEVNULL, check=True)
        monkeypatch.setattr(sys, "stdin", io.StringIO((tmp_path / "input").read_text()))
        status, out, err = run(capsys, *(tmp_path / "arguments").read_text().split("\0")[:-1])
        assert status == 0, err
        return out.splitlines()

    return follow


def test_stops(follow):
    (answer,) = follow("--stop")
    assert answer.startswith("w")
    assert "12" not in answer


def test_a_file_of_prompts(follow):
    assert [(row["id"], bool(row["text"])) for row in map(json.loads, follow("--prompts"))] == [(1, True), (2, True)]


def test_chat(follow):
    assert len(follow("nibblemoe chat")) == 2


def test_will_it_fit(follow):
    labels = [line.split()[0] for line in follow("inspect", "quantize.md") if line]
    assert {"Quantised", "Loaded", "Offloaded", "Cache"} <= set(labels)


def test_a_dry_run_that_keeps_a_layer(follow, tmp_path):
    lines = follow("--dry-run", "quantize.md")
    assert lines[0].startswith("Would quantise the routed experts of 1 layers, 3 matrices of attention")
    assert "for --keep: model.layers.0.block_sparse_moe.experts" in lines[2]
    assert not list(tmp_path.glob("model-*"))


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_answer(capsys, tiny, tmp_path, monkeypatch):
    """A folder of the model's name wins over the hub, and a script notes what make would run."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny.original, "ibm-granite/granite-3.1-1b-a400m-instruct")
    (script := tmp_path / "nibblemoe").write_text("#!/bin/sh\nprintf '%s\\0' \"$@\" >> commands; echo >> commands\n")
    script.chmod(0o755)
    make = ["make", "-f", DOCS.parent / "Makefile", "answer", f"BIN={tmp_path}", "ENVIRONMENT=", 'QUESTION=w1\'s "w2"']
    subprocess.run(make, env={"PATH": os.environ["PATH"]}, check=True, capture_output=True)
    quantize, generate = (line.split("\0")[:-1] for line in (tmp_path / "commands").read_text().splitlines())
    assert run(capsys, *quantize, "--method", "nearest")[0] == 0
    status, out, _ = run(capsys, *generate, "--max-new-tokens", "4")
    assert (status, out[0], generate[-1]) == (0, "w", 'w1\'s "w2"')
