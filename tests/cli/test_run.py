"""`nibblemoe run`. One test pays for real processes from end to end; the others start where it would exec."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import nibblemoe
from nibblemoe.cli import run as command
from tests.cli.test_main import run

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs exec and signals")
pytest.importorskip("transformers")

SOURCE = str(Path(nibblemoe.__file__).parents[1])
CHILD = """
from transformers.models.mixtral.modeling_mixtral import MixtralForCausalLM
import sys
print(type(MixtralForCausalLM.from_pretrained(sys.argv[1]).model.layers[0].mlp.experts.packed).__name__, flush=True)
"""
PARENT = f"""
import subprocess, sys, time
subprocess.run([sys.executable, "-c", {CHILD!r}, sys.argv[1]], check=True)
time.sleep(60)
"""


def test_a_child_has_the_hook_and_a_signal_reaches_the_tool(tiny, tmp_path):
    (tmp_path / "tool.py").write_text(PARENT)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([SOURCE, os.environ.get("PYTHONPATH", SOURCE)])}
    arguments = [sys.executable, "-m", "nibblemoe", "run", tmp_path / "tool.py", tiny.quantized]
    with subprocess.Popen(arguments, env=environment, stdout=subprocess.PIPE, text=True) as process:
        line = process.stdout.readline()
        process.terminate()
    assert (line, process.returncode) == ("Fp4Experts\n", -signal.SIGTERM)


@pytest.fixture
def launch(capfd, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "_become", lambda arguments, env: sys.exit(subprocess.call(arguments, env=env)))
    return lambda *arguments: run(capfd, "run", *arguments)


@pytest.mark.parametrize("start", [("tool.py",), ("-m", "tool"), (sys.executable, "-u", "tool.py"), ("--", "tool")])
def test_arguments_and_the_exit_status_pass_through(start, launch, tmp_path, monkeypatch):
    code = "import sys; print(sys.argv[1:], sys.meta_path[0].__module__, 'torch' in sys.modules); sys.exit(7)"
    for name in "tool.py", "tool":
        (tmp_path / name).write_text(f"#!{sys.executable}\n{code}")
    (tmp_path / "tool").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    arguments = ["--help", "a b", "--", "-I", ""]
    assert launch(*start, *arguments) == (7, f"{arguments} sitecustomize False\n", "")


def test_the_environments_own_sitecustomize_still_runs(launch, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("mark = 'own'; print('started')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert launch("-c", "import sitecustomize; print(sitecustomize.mark)") == (0, "started\nown\n", "")


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ((), 2, "Missing argument"),
        (("no-such-tool",), 127, "command not found"),
        ((".",), 126, "not a program"),
        ((sys.executable, "-uI", "tool.py"), 1, "without the hook"),
    ],
)
def test_what_cannot_run_is_named(arguments, status, cause, launch):
    got, out, err = launch(*arguments)
    assert (got, out) == (status, "")
    assert cause in err
