"""The peak resident memory of a statement, mapped file pages included, measured in a fresh process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

_SCRIPT = """
import re, torch, nibblemoe
from pathlib import Path

def status(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

{setup}
Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
before = status("VmRSS")
{statement}
print(status("VmHWM") - before)
"""


def peak_growth(setup: str, statement: str) -> int:
    """Bytes by which `statement` raises resident memory at its peak."""
    if not os.access("/proc/self/clear_refs", os.W_OK):
        pytest.skip("needs Linux's peak memory counter")
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1] / "src")}
    script = _SCRIPT.format(setup=setup, statement=statement)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr
    return int(done.stdout)
