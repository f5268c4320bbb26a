"""`nibblemoe quantize`: write a 16-bit or FP8 checkpoint as an FP4 one."""

import json
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from rich.filesize import decimal

from nibblemoe.calibration import FILE_TOKENS, MIN_TOKENS, OWN_TOKENS, SELF, Calibration
from nibblemoe.checkpoint.errors import listed
from nibblemoe.checkpoint.export.calibrator import CalibrationReport
from nibblemoe.checkpoint.export.convert import Summary, quantize_checkpoint
from nibblemoe.checkpoint.io import open_source
from nibblemoe.checkpoint.schemes import DIALECTS, MODELOPT
from nibblemoe.cli.models import chosen_tokenizer, quiet_transformers
from nibblemoe.cli.options import DEVICE_HELP, choice, chosen_device, option
from nibblemoe.cli.progress import progress_bar
from nibblemoe.formats.spec import FORMATS
from nibblemoe.quantization.hessian import PRIOR_TOKENS
from nibblemoe.quantization.weights import METHODS

Callback = Callable[..., None]


def quantize(
    source: Annotated[
        str, typer.Argument(help="A 16-bit or FP8 checkpoint: a folder or a hub id.", show_default=False)
    ],
    dest: Annotated[Path, typer.Argument(help="The folder to create.", show_default=False)],
    format: Annotated[str, typer.Option(help="nvfp4 or mxfp4.")] = "nvfp4",
    dialect: Annotated[str, typer.Option(help="Whose layout to write: modelopt or compressed-tensors.")] = MODELOPT,
    method: Annotated[
        str, typer.Option(help="search: each block's scale for the least error; nearest: plain rounding.")
    ] = "search",
    calibration: Annotated[
        str | None,
        option(
            metavar="FILE",
            help="Round for this text, which halves the loss: plain text, JSON lines of chat messages, or the word "
            "self to have the model write its own.",
        ),
    ] = None,
    calibration_tokens: Annotated[
        int | None,
        option(min=MIN_TOKENS, help=f"The most to use: {FILE_TOKENS} of a file, or {OWN_TOKENS} of its own."),
    ] = None,
    seed: Annotated[int | None, option(min=0, max=2**32 - 1, help="Of the calibration's sample; 0.")] = None,
    activation_scales: Annotated[
        bool, typer.Option("--activation-scales", help="Write calibrated scales of the inputs too, for W4A4.")
    ] = False,
    tokenizer: Annotated[str | None, option(help="For calibration: a folder or a hub id, in place of its own.")] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the tokenizer's own Python code, if it has any.")
    ] = False,
    adapter: Annotated[
        str | None,
        option(metavar="FOLDER", help="Merge this LoRA adapter first. Rounding loses much of a small update."),
    ] = None,
    attention: Annotated[bool, typer.Option("--attention", help="Quantise the attention projections too.")] = False,
    shared_experts: Annotated[bool, typer.Option("--shared-experts", help="Quantise the shared experts too.")] = False,
    keep: Annotated[
        list[str] | None,
        option(
            metavar="PATTERN", help="Leave the modules that match unquantised, as in '*.layers.0'; may be repeated."
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would be written, from the headers alone, and write nothing.")
    ] = False,
    device: Annotated[str | None, option(help=DEVICE_HELP)] = None,
    revision: Annotated[str | None, option(help="A branch, tag or commit on the hub.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
) -> None:
    """Write a checkpoint whose routed experts are FP4, in ModelOpt's or compressed-tensors' layout.

    One matrix is in memory at a time, or with --calibration one layer. DEST must not exist, and appears only once it
    is complete. If a calibration is interrupted, the same command goes on from its last layer.

    \b
    Examples:
      nibblemoe quantize ibm-granite/granite-3.1-1b-a400m-instruct granite-nvfp4
      nibblemoe quantize ./model ./model-nvfp4 --calibration text.txt
      nibblemoe quantize ./model ./model-mxfp4 --format mxfp4 --dialect compressed-tensors --attention
      nibblemoe quantize ./model ./model-nvfp4 --keep '*.layers.0' --dry-run
    """
    start = time.perf_counter()
    dependent = {
        "--calibration-tokens": calibration_tokens is not None,
        "--seed": seed is not None,
        "--activation-scales": activation_scales,
        "--tokenizer": tokenizer is not None,
        "--trust-remote-code": trust_remote_code,
    }
    if calibration is None and (given := next((name for name in dependent if dependent[name]), None)):
        raise typer.BadParameter("it needs --calibration", param_hint=given)
    with progress_bar("Quantising") as bar, _unwinding_on_signals() as checked:
        settings = None
        if calibration is not None:
            quiet_transformers()
            words = None
            if tokenizer is not None or trust_remote_code:
                words = chosen_tokenizer(open_source(source, revision), tokenizer, trust_remote_code)
            settings = Calibration(
                calibration,
                tokens=calibration_tokens,
                seed=seed or 0,
                activation_scales=activation_scales,
                tokenizer=words,
                progress=checked(lambda line: typer.echo(line, err=True)),
            )
        summary = quantize_checkpoint(
            source,
            dest,
            choice(format, FORMATS, "--format"),
            dialect=choice(dialect, DIALECTS, "--dialect"),
            method=choice(method, METHODS, "--method"),
            calibration=settings,
            adapter=adapter,
            attention=attention,
            shared_experts=shared_experts,
            keep=keep or (),
            dry_run=dry_run,
            device=chosen_device(device),
            revision=revision,
            progress=checked(bar),
            warn=lambda message: typer.echo(f"warning: {message}", err=True),
        )
    seconds = time.perf_counter() - start
    typer.echo(json.dumps({**asdict(summary), "seconds": seconds}, indent=2) if as_json else _text(summary, seconds))


def _text(summary: Summary, seconds: float) -> str:
    parts = [f"the routed experts of {summary.expert_layers} layers"]
    parts += [f"{count} matrices of {kind}" for kind, count in summary.dense_modules.items()]
    what = f"{', '.join(parts)} to {summary.dialect} {summary.format.upper()} by {summary.method}"
    where = f"{summary.destination}: {decimal(summary.bytes)}, from {decimal(summary.source_bytes)}"
    if summary.dry_run:
        lines = [f"Would quantise {what}.", f"Would write {where}. Nothing was written."]
    else:
        lines = [f"Quantised {what}.", f"Wrote {where}, in {seconds:.0f} s."]
    if summary.calibration:
        lines += _calibration_lines(summary.calibration, summary.dry_run)
    if summary.fp8_modules:
        lines.append(f"{summary.fp8_modules} other modules stay in FP8, with the same values.")
    if summary.spared_modules:
        lines.append(f"Left as they were, for --keep: {listed(summary.spared_modules)}.")
    if summary.kept_modules:
        lines.append(f"Left as they were, since their rows are not whole blocks: {listed(summary.kept_modules)}.")
    engines = "vLLM does not" if summary.vllm_refusal else "so does vLLM if it has this family"
    lines += [
        f"nibblemoe loads it, and {engines}; docs/quantize.md has the other engines.",
        "Plain transformers gets it wrong, even without an error: use nm.load_model, nm.register() or nibblemoe run.",
    ]
    return "\n".join(lines)


def _calibration_lines(report: CalibrationReport, dry_run: bool) -> list[str]:
    text = "its own text" if report.text == SELF else report.text
    scales = ", with activation scales" * report.activation_scales
    lines = [f"{'Would calibrate' if dry_run else 'Calibrated'} on {report.tokens} tokens of {text}{scales}."]
    if report.parts:
        width = max(len(part.module) for part in report.parts)
        heading = "Error on held-out tokens"
        lines += ["", f"{heading:{width}}  Calibrated  Nearest  Experts that saw under {PRIOR_TOKENS} tokens"]
        for part in report.parts:
            rare = listed(f"{expert} ({tokens})" for expert, tokens in part.rare_experts)
            row = f"{part.module:{max(width, len(heading))}}  {part.error:10.2%}  {part.nearest_error:7.2%}  {rare}"
            lines.append(row.rstrip())
        lines.append("")
    if unseen := sum(not tokens for part in report.parts for _, tokens in part.rare_experts):
        lines.append(f"{unseen} experts saw no token, and were rounded by search.")
    if report.unreached:
        lines.append(f"Rounded by search, since no text runs through them: {listed(report.unreached)}.")
    return lines


@contextmanager
def _unwinding_on_signals() -> Iterator[Callable[[Callback], Callback]]:
    """Treat a polite kill or a closed terminal as Ctrl-C, so that the unfinished folder is removed.

    Python drops an exception that is raised in a finaliser or a callback from C, as during compilation, so this
    gives a wrapper for callbacks of progress, which raises it again.
    """
    received = False

    def interrupt(number: int, frame: object) -> NoReturn:
        nonlocal received
        received = True
        raise KeyboardInterrupt

    def checked(callback: Callback) -> Callback:
        def call(*arguments: object) -> None:
            if received:
                raise KeyboardInterrupt
            callback(*arguments)

        return call

    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]  # nohup's choice stands
    previous = {number: signal.signal(number, interrupt) for number in heeded}
    try:
        yield checked
    except BaseException as error:
        if received:
            raise typer.Abort from error
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
