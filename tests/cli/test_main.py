import io
import os
import subprocess
import sys
from pathlib import Path

import pytest

import nibblemoe
from nibblemoe.cli import TRACEBACK_VARIABLE, bench, main


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    return stop.value.code, *capsys.readouterr()


def test_python_m_prints_the_version():
    environment = os.environ | {"PYTHONPATH": str(Path(nibblemoe.__file__).parents[1])}
    command = [sys.executable, "-m", "nibblemoe", "--version"]
    assert subprocess.check_output(command, env=environment, text=True) == f"nibblemoe {nibblemoe.__version__}\n"


@pytest.mark.parametrize("arguments", [(), ("--help",), ("-h",)])
def test_help_lists_the_commands(capsys, arguments):
    status, out, err = run(capsys, *arguments)
    assert (status, err) == (0, "")
    assert "bench" in out
    assert "inspect" in out


@pytest.mark.parametrize("command", ["bench", "inspect", "quantize", "generate", "chat", "serve", "eval"])
def test_each_command_has_an_example(capsys, command):
    status, out, _ = run(capsys, command, "--help")
    assert status == 0
    assert f"nibblemoe {command}" in out.partition("Example")[2]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["benhc"], "benhc"),
        (["--verbose"], "--verbose"),
        (["bench", "--tokens"], "--tokens"),
        (["bench", "--layer", "twelve"], "--layer"),
        (["bench", "one", "two"], "two"),
        (["inspect"], "checkpoint"),
    ],
)
def test_a_usage_error_is_one_line(capsys, arguments, named):
    status, out, err = run(capsys, *arguments)
    assert (status, out) == (2, "")
    assert err.startswith("error: ")
    assert err.count("\n") == 1
    assert named in err.lower()


def test_a_message_cannot_break_its_line_or_steer_the_terminal(capsys, tmp_path):
    status, _, err = run(capsys, "inspect", f"{tmp_path}/first\nsecond\x1b[2J")
    assert status == 1
    assert err.count("\n") == 1
    assert "first second\\x1b[2J" in err


def test_the_traceback_can_be_asked_for(monkeypatch, tmp_path):
    monkeypatch.setenv(TRACEBACK_VARIABLE, "1")
    with pytest.raises(ValueError, match="no such folder"):
        main(["inspect", str(tmp_path / "absent")])


def test_a_bug_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr(bench, "DEFAULT_TOKENS", {})
    with pytest.raises(KeyError):
        main(["bench"])


def test_what_the_locale_cannot_write_is_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), encoding="ascii"))
    monkeypatch.setattr(nibblemoe.cli, "app", lambda *_, **__: print("café", flush=True))
    with pytest.raises(SystemExit):
        main([])
    assert written.getvalue() == b"caf\\xe9\n"
