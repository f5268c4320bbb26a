"""`nibblemoe run`: another Python tool, in which `from_pretrained` opens FP4 checkpoints."""

import os
import re
import shutil
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, NoReturn

import typer

_STARTUP = Path(__file__).resolve().with_name("startup")
_PYTHON = re.compile(r"python[\d.]*(?:\.exe)?")
_DEAF = re.compile(r"-[bBdiOPqsuvx]*[EIS]\w*")  # options under which Python would not import our sitecustomize


def run(
    command: Annotated[
        list[str], typer.Argument(help="A program, a .py file or -m MODULE, and its arguments.", show_default=False)
    ],
) -> None:
    """Run a Python tool with `nibblemoe.register()` in force, in it and in the Python processes that it starts.

    The tool takes this process's place, so its streams, signals and exit status are its own.

    \b
    Examples:
      nibblemoe run lm_eval --model hf --model_args pretrained=granite-nvfp4 --tasks arc_easy
      nibblemoe run script.py granite-nvfp4
    """
    if find_spec("transformers") is None:
        raise ImportError("run needs transformers: in a clone, pip install '.[transformers]'")
    arguments = _resolved(command)
    paths = filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])
    _become(arguments, os.environ | {"PYTHONPATH": os.pathsep.join(paths)})


def _resolved(command: list[str]) -> list[str]:
    """A program beside our Python comes before one on PATH, since only that environment is known to have us."""
    name, *rest = command
    if name in ("-m", "-c") or (name.endswith(".py") and os.path.isfile(name)):
        return [sys.executable, *command]
    if (program := shutil.which(name, path=os.path.dirname(sys.executable)) or shutil.which(name)) is None:
        cause, status = (
            ("is not a program that can be run", 126) if os.path.exists(name) else ("command not found", 127)
        )
        typer.echo(f"error: {name!r}: {cause}", err=True)
        raise typer.Exit(status)
    if _PYTHON.fullmatch(os.path.basename(program)):
        for option in rest:
            if _DEAF.fullmatch(option):
                raise ValueError(f"python {option} would start without the hook; call nibblemoe.register() instead")
            if not option.startswith("-") or option.startswith(("-m", "-c")):
                break
    return [program, *rest]


def _become(arguments: list[str], environment: dict[str, str]) -> NoReturn:
    if os.name == "nt":  # where exec would return to the shell at once
        signal.signal(signal.SIGINT, lambda number, frame: None)
        raise typer.Exit(subprocess.call(arguments, env=environment))
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores them, and the tool would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execve(arguments[0], arguments, environment)
