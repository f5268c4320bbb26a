import io
import json
import shutil
import subprocess
import sys

import pytest

from tests.cli.recipes import recipe
from tests.cli.test_main import run

pytestmark = pytest.mark.skipif(not shutil.which("sh"), reason="needs a shell")
RECORD = "nibblemoe() { printf '%s\\0' \"$@\" > arguments; cat > input; }\n"


@pytest.fixture
def follow(capsys, tiny, tmp_path, monkeypatch):
    """A shell works out a recipe's arguments and input, and the command then runs here, which spares its imports."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny.quantized, "granite-nvfp4")

    def follow(word):
        subprocess.run(["sh", "-c", RECORD + recipe("sh", word)], stdin=subprocess.DEVNULL, check=True)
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
