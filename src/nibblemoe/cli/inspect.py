"""`nibblemoe inspect`: what a checkpoint holds, and anything wrong with it."""

import json
from collections.abc import Iterator
from dataclasses import asdict, astuple, replace
from typing import Annotated

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from nibblemoe.checkpoint.errors import ranges
from nibblemoe.checkpoint.io import Entry, TensorTable
from nibblemoe.checkpoint.models.config import ModelConfig
from nibblemoe.checkpoint.read import StoredMatrix
from nibblemoe.checkpoint.report import LayerReport, Memory, Report, inspect_checkpoint
from nibblemoe.formats.spec import FORMATS, Format
from nibblemoe.integrations.transformers import require_transformers


def inspect(
    checkpoint: Annotated[str, typer.Argument(help="A folder, a .gguf file, or a hub id.", show_default=False)],
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")] = None,
    download: Annotated[
        bool, typer.Option("--download", help="Download hub files to check their values, not only their headers.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    headers_only: Annotated[
        bool, typer.Option("--headers-only", help="Do not read scales and weights to check that they are finite.")
    ] = False,
) -> None:
    """Show a checkpoint's dialect and layers, the memory that it needs, and anything wrong with it.

    Problems go to standard error, one to a line, and make the exit status 1.

    Example: nibblemoe inspect ibm-granite/granite-3.1-1b-a400m-instruct
    """
    report = inspect_checkpoint(
        checkpoint, revision=revision, download=download, values=not headers_only, survey_model=_survey_model
    )
    if as_json:
        typer.echo(json.dumps({"ok": not report.problems, **asdict(report)}, indent=2))
    elif report.layers:
        _show(report, headers_only)
    for problem in report.problems:
        typer.echo(f"error: {_printable(problem)}", err=True)
    if report.problems:
        raise typer.Exit(1)


def _survey_model(
    config: ModelConfig, files: TensorTable, quantize: Format | None
) -> tuple[list[Entry | StoredMatrix], Memory]:
    require_transformers("it")
    from nibblemoe.integrations.transformers.survey import survey_model

    return survey_model(config, files, quantize)


def _show(report: Report, headers_only: bool) -> None:
    typer.echo(f"Checkpoint  {_printable(report.checkpoint)}")
    if report.model_type:
        method = f", quant_method {_printable(report.quant_method)}" if report.quant_method else ""
        typer.echo(f"Model       {report.model_type}{method}")
        for line in _functions(report):
            typer.echo(f"Experts     {line}")
    typer.echo()
    Console(markup=False, highlight=False).print(_table(report.layers))
    typer.echo()
    if sizes := list(_sizes(report)):
        typer.echo("\n".join(sizes) + "\n")
    sound = [layer for layer in report.layers if layer.ok]
    if any(layer.format not in FORMATS for layer in sound):
        typer.echo('Unquantised and FP8 layers become FP4 with quantize="nvfp4" or "mxfp4".')
    for note in report.notes:
        typer.echo(_printable(note))
    if not report.problems:
        if not report.values_checked:
            remedy = "read; leave out --headers-only" if headers_only else "fetched; add --download"
            typer.echo(f"Only headers were {remedy} to check the scales and weights too.")
        typer.echo("No problems found.")


def _sizes(report: Report) -> Iterator[str]:
    if report.quantized_bytes:
        yield f"Quantised   {decimal(report.quantized_bytes)} on disk, from nibblemoe quantize with its defaults"
    if (memory := report.memory) is None:
        return
    how = ", with the experts in NVFP4" if report.quantized_bytes else ""
    yield f"Loaded      {decimal(memory.on_gpu)} on a GPU, or {decimal(memory.on_cpu)} on the CPU{how}"
    card, host = decimal(memory.offloaded_on_gpu), decimal(memory.offloaded_on_host)
    yield f"Offloaded   {card} on the GPU and {host} on the host, with --experts-device cpu"
    if (cache := memory.cache) is None:
        yield f"Cache       not known, since {_printable(str(memory.cache_unknown))}"
        return
    fixed = f", and {decimal(cache.fixed)} for each sequence" if cache.fixed else ""
    yield f"Cache       {decimal(cache.per_1000_tokens)} for each 1,000 tokens{fixed}"
    if cache.window:
        part = decimal(cache.windowed_per_1000_tokens)
        yield f"            {part} of that is in sliding windows, which need only the last {cache.window:,} tokens"


def _functions(report: Report) -> Iterator[str]:
    """One line for each function that the layers compute."""
    layers: dict[tuple[str | None, float | None, float | None], list[int]] = {}
    for layer in report.layers:
        if layer.activation:
            layers.setdefault(layer.function, []).append(layer.layer)
    for activation, limit, alpha in layers or [(report.activation, report.limit, report.alpha)]:
        parts = [f"{activation}, {'gated' if report.gated else 'no gate'}"]
        if limit is not None:
            parts.append(f"clamped at {limit:g}")
        if alpha is not None:
            parts.append(f"alpha {alpha:g}")
        parts.append(f"routing weight on the {'input' if report.weight_on_input else 'output'}")
        where = f"layer {ranges(layers[activation, limit, alpha])}: " if len(layers) > 1 else ""
        yield where + ", ".join(parts)


def _table(layers: list[LayerReport]) -> Table:
    """One row for each set of layers that are alike."""
    alike: dict[tuple[object, ...], list[LayerReport]] = {}
    for layer in layers:
        alike.setdefault(
            astuple(replace(layer, layer=0, top_k=None, activation=None, limit=None, alpha=None)), []
        ).append(layer)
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
