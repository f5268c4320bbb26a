"""Without a GPU, a few tests of its decoders run in Triton's interpreter. `make test-interpreter` runs them all."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

_FEW = "(padded_batch and (gpt_oss or qwen3_5)) or draw1 or draw3 or stop_one_by_one or hook or something_else"


def test_the_decoders_in_the_interpreter():
    files = [str(Path(__file__).with_name(f"test_{name}.py")) for name in ("fused", "generate", "choice")]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "no:huggingface_hub", "-k", _FEW]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run([*command, *files], env=environment, capture_output=True, text=True)
    assert " 7 passed" in " " + done.stdout.splitlines()[-1], done.stdout[-4000:]
