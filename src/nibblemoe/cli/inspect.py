"""`nibblemoe inspect`: what a checkpoint holds, and anything wrong with it."""

import json
from dataclasses import asdict, astuple, replace
from typing import Annotated

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from nibblemoe.checkpoint.errors import ranges
from nibblemoe.checkpoint.report import LayerReport, Report, inspect_checkpoint
from nibblemoe.formats.spec import FORMATS


def inspect(
    checkpoint: Annotated[str, typer.Argument(help="A folder, or a hub id such as owner/name.", show_default=False)],
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")] = None,
    download: Annotated[
        bool, typer.Option("--download", help="Download hub files to check their scales, not only their headers.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Show a checkpoint's dialect, layers and sizes, and anything wrong with it.

    Problems go to standard error, one to a line, and make the exit status 1.

    Example: nibblemoe inspect ibm-granite/granite-3.1-1b-a400m-instruct
    """
    report = inspect_checkpoint(checkpoint, revision=revision, download=download)
    if as_json:
        typer.echo(json.dumps({"ok": not report.problems, **asdict(report)}, indent=2))
    elif report.layers:
        _show(report)
    for problem in report.problems:
        typer.echo(f"error: {_printable(problem)}", err=True)
    if report.problems:
        raise typer.Exit(1)


def _show(report: Report) -> None:
    typer.echo(f"Checkpoint  {_printable(report.checkpoint)}")
    if report.model_type:
        method = f", quant_method {_printable(report.quant_method)}" if report.quant_method else ""
        typer.echo(f"Model       {report.model_type}{method}")
        typer.echo(f"Experts     {_function(report)}")
    typer.echo()
    Console(markup=False, highlight=False).print(_table(report.layers))
    typer.echo()
    sound = [layer for layer in report.layers if layer.ok]
    if any(layer.format not in FORMATS for layer in sound):
        typer.echo('Unquantised and FP8 layers become FP4 with quantize="nvfp4" or "mxfp4".')
    if any(layer.dialect != "unquantised" and not layer.scales_checked for layer in sound):
        typer.echo("Only headers were fetched; add --download to check the scales too.")
    if not report.problems:
        typer.echo("No problems found.")


def _function(report: Report) -> str:
    parts = [f"{report.activation}, {'gated' if report.gated else 'no gate'}"]
    if report.limit is not None:
        parts.append(f"clamped at {report.limit:g}")
    if report.alpha is not None:
        parts.append(f"alpha {report.alpha:g}")
    return ", ".join([*parts, f"routing weight on the {'input' if report.weight_on_input else 'output'}"])


def _table(layers: list[LayerReport]) -> Table:
    """One row for each set of layers that are alike."""
    alike: dict[tuple[object, ...], list[LayerReport]] = {}
    for layer in layers:
        alike.setdefault(astuple(replace(layer, layer=0)), []).append(layer)
    table = Table("Layers", "Dialect", "Format", "E", "H", "I", "Size each", "State", box=None, pad_edge=False)
    for group in alike.values():
        first = group[0]
        size = None if first.bytes is None else decimal(first.bytes)
        cells = first.dialect, first.format, first.experts, first.hidden_size, first.inner_size, size
        texts = ("-" if cell is None else str(cell) for cell in cells)
        table.add_row(ranges(layer.layer for layer in group), *texts, "ok" if first.ok else "error")
    return table


def _printable(text: str) -> str:
    """Names come from the files, and must not break a line or steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
