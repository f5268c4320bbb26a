"""`nibblemoe tune`: time a layer's candidate plans on this card, and save those that beat the rules."""

from typing import Annotated

import torch
import typer

from nibblemoe.checkpoint.io.folder import replacing_files
from nibblemoe.cli.bench_subject import check_memory, checkpoint_subject, named_shape, numbers, random_subject, refuse
from nibblemoe.cli.options import DTYPES, choice, chosen_device, chosen_dtype, device_name, option
from nibblemoe.formats.spec import FORMATS
from nibblemoe.kernels.tuning import tuned
from nibblemoe.measure.layer import LayerBench
from nibblemoe.measure.shapes import SHAPES
from nibblemoe.measure.tune import Tuner

DEFAULT_TOKENS = [1 << bit for bit in range(13)]
_PRECISIONS = "w4a16", "w4a8", "w4a4"


def tune(
    checkpoint: Annotated[
        str | None, typer.Argument(help="A folder or a hub id, of which one layer is read.", show_default=False)
    ] = None,
    shape: Annotated[
        str | None, option(help=f"In place of CHECKPOINT: HIDDEN,INNER,EXPERTS,TOP_K, or one of {', '.join(SHAPES)}.")
    ] = None,
    layer: Annotated[int | None, option(min=0, help="The checkpoint's layer; by default its first.")] = None,
    revision: Annotated[str | None, option(help="A branch, tag or commit on the hub.")] = None,
    tokens: Annotated[list[str] | None, option(metavar="N,N,...", help="By default 1, 2, 4 and so on to 4096.")] = None,
    top_k: Annotated[int | None, option(min=1, help="Experts a token, in place of the model's own.")] = None,
    format: Annotated[str | None, option(help="nvfp4 or mxfp4, for --shape or a 16-bit checkpoint.")] = None,
    precision: Annotated[str, typer.Option(help=f"One of {', '.join(_PRECISIONS)}.")] = "w4a16",
    dtype: Annotated[str, typer.Option(help="Of the tokens: bf16 or fp16.")] = "bf16",
    device: Annotated[str, typer.Option(help="cuda or cuda:N.")] = "cuda",
) -> None:
    """Time the kernels' tiles for one model's experts on this GPU, and save those that beat the built-in rules.

    Every plan is checked against the float32 reference first. Later processes on a card of the same name read the file,
    from ~/.cache/nibblemoe or from the folder that NIBBLEMOE_TUNING names. Delete it to go back to the rules.

    \b
    Examples:
      nibblemoe tune granite-nvfp4
      nibblemoe tune --shape qwen3-30b --tokens 1,16,256
    """
    if (checkpoint is None) == (shape is None):
        raise typer.BadParameter("give either it or --shape", param_hint="CHECKPOINT")
    counts = sorted({count for text in tokens or () for count in numbers(text, "--tokens")}) or DEFAULT_TOKENS
    format = None if format is None else choice(format, FORMATS, "--format")
    precision = choice(precision, _PRECISIONS, "--precision")
    if device.lower() == "cpu":
        raise typer.BadParameter("only the GPU's kernels have tiles to choose among", param_hint="--device")
    where = chosen_device(device)
    path, kind = tuned.path_for(device_name(where)), DTYPES[chosen_dtype(dtype, where)]
    try:
        tuned.read(path)
    except ValueError as error:
        raise ValueError(f"{error}; delete it, or name another folder in {tuned.FOLDER_VARIABLE}") from error
    if checkpoint is None:
        refuse("needs a CHECKPOINT", layer=layer, revision=revision)
        name, sizes = named_shape(shape or "", {"top_k": top_k, "format": format})
        subject = random_subject(name, sizes, where, 0, precision=precision)
    else:
        subject = checkpoint_subject(
            checkpoint, layer, where, revision=revision, format=format, top_k=top_k, precision=precision
        )
    check_memory(4 * (4 * subject.shape.hidden + subject.shape.experts) * counts[-1], where, f"{counts[-1]} tokens")
    typer.echo(f"{subject.name}: {subject.shape}, on {device_name(where)}")
    with torch.cuda.device(where):
        plans = _find(Tuner(LayerBench(subject.layer, subject.shape, subject.arguments, "uniform", kind)), counts)
    with replacing_files(path.parent, lambda folder: ()) as folder:
        saved, key = tuned.read(path), tuned.key_of(subject.layer._spec, subject.shape.top_k)
        (folder / path.name).write_text(tuned.to_text(saved | {key: saved.get(key, {}) | plans}))
    typer.echo(f"\nEvery plan agrees with the reference. Saved in {path}")


def _find(tuner: Tuner, counts: list[int]) -> dict[int, str | None]:
    tuner.compile(counts)
    typer.echo(f"\n{'tokens':>6} {'plans':>6} {'rule, us':>9} {'best, us':>9} {'speed-up':>9}  chosen")
    plans = {}
    for trial in map(tuner.trial, counts):
        times, best = list(trial.microseconds.values()), trial.best
        plans[trial.tokens] = None if best is None else repr(best)
        figures = f"{trial.tokens:6} {len(times):6} {times[0]:9.1f} {min(times):9.1f} {trial.gain:9.2f}"
        typer.echo(f"{figures}  {'the rule' if best is None else type(best).__name__}")
    return plans
