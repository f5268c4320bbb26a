"""`nibblemoe bench`: run one layer, check it against the reference, and print its speed."""

from pathlib import Path
from typing import Annotated

import torch
import typer

from nibblemoe import __version__
from nibblemoe.cli import bench_output
from nibblemoe.cli.bench_subject import check_memory, checkpoint_subject, named_shape, numbers, random_subject, refuse
from nibblemoe.cli.options import DEVICE_HELP, DTYPES, choice, chosen_device, chosen_dtype, device_name, option
from nibblemoe.formats.activation import ACTIVATIONS
from nibblemoe.formats.spec import FORMATS
from nibblemoe.layers.checks import PRECISIONS
from nibblemoe.measure.inputs import ROUTINGS, check_routing
from nibblemoe.measure.layer import LayerBench
from nibblemoe.measure.shapes import SHAPES

DEFAULT_SHAPES = {"cuda": "qwen3.5-35b", "cpu": "granite-3.1-1b"}
DEFAULT_TOKENS = {"cuda": [1, 16, 256, 4096], "cpu": [1, 16, 256]}


def bench(
    checkpoint: Annotated[
        str | None, typer.Argument(help="A folder or a hub id. Without one the weights are random.", show_default=False)
    ] = None,
    layer: Annotated[int | None, option(min=0, help="The checkpoint's layer; by default its first.")] = None,
    revision: Annotated[str | None, option(help="A branch, tag or commit on the hub.")] = None,
    shape: Annotated[str | None, option(help=f"HIDDEN,INNER,EXPERTS,TOP_K, or one of {', '.join(SHAPES)}.")] = None,
    tokens: Annotated[list[str] | None, option(metavar="N,N,...", help="Token counts, one row each.")] = None,
    top_k: Annotated[int | None, option(min=1, help="Experts a token, in place of the model's own.")] = None,
    format: Annotated[str | None, option(help="nvfp4 or mxfp4, for random weights or a 16-bit checkpoint.")] = None,
    activation: Annotated[str | None, option(help=f"For random weights: {', '.join(ACTIVATIONS)}.")] = None,
    biases: Annotated[bool | None, option("--biases/--no-biases", help="For random weights.")] = None,
    gate: Annotated[bool | None, option("--gate/--no-gate", help="For random weights.")] = None,
    dtype: Annotated[str, typer.Option(help="Of the tokens: bf16, fp16, or fp32 on the CPU.")] = "bf16",
    device: Annotated[str | None, option(help=DEVICE_HELP)] = None,
    precision: Annotated[str, typer.Option(help=f"One of {', '.join(PRECISIONS)}.")] = "w4a16",
    routing: Annotated[
        str,
        typer.Option(help="uniform; skewed: a few experts take half of the ids; remote: 7 of 8 ids are other ranks'."),
    ] = "uniform",
    batch_invariant: Annotated[
        bool, typer.Option("--batch-invariant", help="Give a token the same bits in any batch.")
    ] = False,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Of the random weights, tokens and routing.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
    plot: Annotated[Path | None, option(dir_okay=False, metavar="FILE", help="Also plot time and floor.")] = None,
) -> None:
    """Run one layer of experts, check it against the float32 reference, and print its speed.

    The floor is the time to read the routed experts' weights or to do the arithmetic, whichever is longer, at the
    device's measured rates; a layer that fits a CPU's cache can beat it. The error is that of the worst token; if it is
    too large the exit status is 1.

    \b
    Examples:
      nibblemoe bench
      nibblemoe bench --shape 2048,768,128,8 --format mxfp4 --tokens 1,64
      nibblemoe bench ibm-granite/granite-3.1-1b-a400m-instruct --layer 12
    """
    where = chosen_device(device)
    counts = [count for text in tokens or () for count in numbers(text, "--tokens")] or DEFAULT_TOKENS[where.type]
    dtype = chosen_dtype(dtype, where)
    routing = choice(routing, ROUTINGS, "--routing")
    format = None if format is None else choice(format, FORMATS, "--format")
    activation = None if activation is None else choice(activation, ACTIVATIONS, "--activation")
    options = {"precision": choice(precision, PRECISIONS, "--precision"), "batch_invariant": batch_invariant}
    if plot is not None:
        bench_output.check_plot(plot)

    if checkpoint is None:
        refuse("needs a CHECKPOINT", layer=layer, revision=revision)
        changes = {"top_k": top_k, "format": format, "activation": activation, "biases": biases, "gated": gate}
        name, sizes = named_shape(DEFAULT_SHAPES[where.type] if shape is None else shape, changes)
        subject = random_subject(name, sizes, where, seed, **options)
    else:
        refuse("is decided by the checkpoint", shape=shape, activation=activation, biases=biases, gate=gate)
        subject = checkpoint_subject(checkpoint, layer, where, revision=revision, format=format, top_k=top_k, **options)
    check_routing(subject.shape, routing)
    floats = 4 * subject.shape.hidden + subject.shape.experts  # input, two outputs, their difference, router scores
    check_memory(4 * floats * max(counts), where, f"{max(counts)} tokens")

    subject.layer.warmup(max(counts), subject.shape.top_k, dtype=DTYPES[dtype])
    runner = LayerBench(subject.layer, subject.shape, subject.arguments, routing, DTYPES[dtype])
    outcome = bench_output.Outcome(
        layer=subject.name,
        shape=subject.shape,
        device=str(where),
        device_name=device_name(where),
        dtype=dtype,
        precision=subject.layer.precision,
        batch_invariant=subject.layer.batch_invariant,
        routing=routing,
        ceilings=runner.ceilings,
        tolerance=runner.tolerance,
        versions={"nibblemoe": __version__, "torch": torch.__version__},
    )
    if not as_json:
        typer.echo(bench_output.heading(outcome))
    for count in counts:
        outcome.rows.append(runner.measure(count, seed + 1))
        if not as_json:
            typer.echo(bench_output.line(outcome.rows[-1]))
    _conclude(outcome, as_json, plot)


def _conclude(outcome: bench_output.Outcome, as_json: bool, plot: Path | None) -> None:
    if as_json:
        typer.echo(bench_output.to_json(outcome))
    if plot is not None:
        bench_output.plot(outcome, plot)
    if outcome.wrong:
        rows = ", ".join(f"{row.error:.1e} at {row.tokens} tokens" for row in outcome.wrong)
        typer.echo(
            f"error: the layer disagrees with the reference by more than {outcome.tolerance:g}: {rows}", err=True
        )
        raise typer.Exit(1)
    if not as_json:
        typer.echo(f"\nEvery token agrees with the float32 reference to within {outcome.tolerance:g}.")
