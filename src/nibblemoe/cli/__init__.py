"""The `nibblemoe` command. Its modules parse and print, and nothing else in the package imports them."""

import gc
import io
import os
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import torch
import typer

from nibblemoe import __version__
from nibblemoe.cli import bench, chat, evaluate, generate, inspect, quantize, run, serve, tune

TRACEBACK_VARIABLE = "NIBBLEMOE_TRACEBACK"
# What the library raises for a bad argument or file, an unfit device, or too little memory.
_REFUSALS = (ValueError, OSError, RuntimeError, MemoryError, ImportError)
_LESS_MEMORY = "Try a shorter text or batch; for a whole model, also --experts-device cpu or a smaller --expert-cache"

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(bench.bench)
app.command()(tune.tune)
app.command()(inspect.inspect)
app.command()(quantize.quantize)
app.command()(generate.generate)
app.command()(chat.chat)
app.command()(serve.serve)
app.command("eval")(evaluate.evaluate)
app.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})(run.run)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"nibblemoe {__version__}")
        raise typer.Exit()


@app.callback(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
def _frame(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Make, run and examine 4-bit (NVFP4, MXFP4) mixture-of-experts models.

    An error is one line on standard error; set NIBBLEMOE_TRACEBACK=1 to see where it came from.

    Example: nibblemoe bench
    """
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Exit with 0, with 2 for a usage error, or with 1 for any other failure."""
    if arguments is None:  # the process is ours. Its imports make much that lasts, and little garbage
        gc.set_threshold(200_000)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the locale cannot
    try:
        status = app(arguments, prog_name="nibblemoe", standalone_mode=False)
    except typer.Abort:
        _fail("interrupted", 130)
    except Exception as error:
        # Usage errors are click's in some releases of typer and its own in others, with this method in common.
        if format_message := getattr(error, "format_message", None):
            _fail(format_message(), getattr(error, "exit_code", 2))
        if not isinstance(error, _REFUSALS) or os.environ.get(TRACEBACK_VARIABLE):
            raise
        if isinstance(error, torch.OutOfMemoryError):
            _fail(f"{str(error).partition('. Of the allocated')[0]}. {_LESS_MEMORY}", 1)
        _fail(str(error) or type(error).__name__, 1)
    sys.exit(status or 0)


def _fail(message: str, status: int) -> NoReturn:
    """A message may quote a file, which must not break the line or steer the terminal."""
    line = "".join(char if char.isprintable() else repr(char)[1:-1] for char in " ".join(message.split()))
    typer.echo(f"error: {line}", err=True)
    sys.exit(status)
