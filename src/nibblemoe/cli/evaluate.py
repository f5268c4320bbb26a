"""`nibblemoe eval`: perplexity on a text, and the distance from a baseline, for each precision."""

import gc
import json
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.table import Column, Table
from safetensors.torch import load_file, save

from nibblemoe.cli import models
from nibblemoe.cli.options import DEVICE_HELP, DTYPES, choice, chosen_device, chosen_dtype, option
from nibblemoe.cli.progress import progress_bar
from nibblemoe.layers.checks import PRECISIONS
from nibblemoe.measure.quality import Quality, cut_windows, predict, score

_BASELINE = "baseline"


def evaluate(
    model: models.ModelArgument,
    text: Annotated[Path, option(exists=True, dir_okay=False, metavar="FILE", help="The text, in UTF-8.")],
    baseline: Annotated[str | None, option(help="A checkpoint to compare with, such as the 16-bit original.")] = None,
    precision: Annotated[
        list[str] | None, option(metavar="P,P,...", help=f"One row each, of {', '.join(PRECISIONS)}; w4a16 by default.")
    ] = None,
    context: Annotated[int, typer.Option(min=2, help="Tokens in each window of the text.")] = 512,
    max_tokens: Annotated[int | None, option(min=2, help="Use only the text's first tokens.")] = None,
    device: Annotated[str | None, option(help=DEVICE_HELP)] = None,
    experts_device: models.ExpertsDeviceOption = None,
    dtype: models.DtypeOption = "bf16",
    format: models.FormatOption = None,
    method: models.MethodOption = "search",
    tokenizer: models.TokenizerOption = None,
    revision: models.RevisionOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Measure perplexity on a text and, with --baseline, KL divergence and top-1 agreement.

    One model is in memory at a time; the baseline's logits wait in a temporary folder.

    \b
    Examples:
      nibblemoe eval granite-nvfp4 --text book.txt --max-tokens 2048
      nibblemoe eval granite-nvfp4 --text book.txt --precision w4a16,w4a4 \\
          --baseline ibm-granite/granite-3.1-1b-a400m-instruct
    """
    where = chosen_device(device)
    experts = None if experts_device is None else chosen_device(experts_device, "--experts-device")
    dtype = chosen_dtype(dtype, where)
    names = [name.strip() for given in precision or ["w4a16"] for name in given.split(",")]
    precisions = list(dict.fromkeys(choice(name, PRECISIONS, "--precision") for name in names))
    subject = models.Subject.checked(model, revision, format, method)
    windows = _windows(subject.tokenizer(tokenizer), text, context, max_tokens)

    results: dict[str, Quality] = {}
    with tempfile.TemporaryDirectory(prefix="nibblemoe-eval-") as folder:
        files = [Path(folder, f"{number}.safetensors") for number in range(len(windows))]
        if baseline is not None:
            logits = predict(models.load_baseline(baseline, where, DTYPES[dtype]), windows)
            results[_BASELINE] = _score(_BASELINE, windows, _saving(logits, files))
        for name in precisions:
            gc.collect()  # a model refers to itself, so the last one may still be there
            logits = predict(subject.load(where, DTYPES[dtype], precision=name, experts_device=experts), windows)
            saved = None if baseline is None else (load_file(file)["logits"] for file in files)
            results[name] = _score(name, windows, logits, saved)

    tokens = sum(map(len, windows))
    if as_json:
        heading = {"model": str(subject), "baseline": baseline, "tokens": tokens, "windows": len(windows)}
        perplexity = None if baseline is None else results[_BASELINE].perplexity
        rows = [{"precision": name, **asdict(results[name])} for name in precisions]
        typer.echo(json.dumps({**heading, "dtype": dtype, "baseline_perplexity": perplexity, "rows": rows}, indent=2))
    else:
        typer.echo(f"Model     {subject}" + ("" if baseline is None else f"\nBaseline  {baseline}"))
        typer.echo(f"Text      {tokens} tokens in {len(windows)} windows, {dtype}\n")
        Console(markup=False, highlight=False).print(_table(results))


def _windows(words: Any, file: Path, length: int, most: int | None) -> list[torch.Tensor]:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file}: is not UTF-8 text: {error.reason} at byte {error.start}") from error
    tokens = words(text, add_special_tokens=False, verbose=False).input_ids[:most]
    # A model that is trained with a first token of its own needs it in every window.
    start = [token for token in words("").input_ids[:1] if token == words.bos_token_id]
    if not (windows := cut_windows(tokens, length, start)):
        raise ValueError(f"{file}: has {len(tokens)} tokens, which is too few to predict one from another")
    return windows


def _saving(logits: Iterable[torch.Tensor], files: list[Path]) -> Iterator[torch.Tensor]:
    for each, file in zip(logits, files, strict=True):
        try:
            file.write_bytes(save({"logits": each.contiguous()}))
        except OSError as error:
            remedy = "lower --max-tokens, or set TMPDIR"
            raise OSError(f"{file.parent}: cannot hold the baseline's logits: {error.strerror}; {remedy}") from error
        yield each


def _score(
    title: str,
    windows: list[torch.Tensor],
    logits: Iterable[torch.Tensor],
    baseline: Iterable[torch.Tensor] | None = None,
) -> Quality:
    with progress_bar(title) as report:

        def counted() -> Iterator[torch.Tensor]:
            for done, each in enumerate(logits, 1):
                yield each
                report(done, len(windows))

        return score(windows, counted(), baseline)


def _table(results: dict[str, Quality]) -> Table:
    headings = ["Perplexity", *(["KL divergence", "Top-1 agreement"] if _BASELINE in results else [])]
    table = Table("", *(Column(heading, justify="right") for heading in headings), box=None, pad_edge=False)
    for name, row in results.items():
        distances = [] if row.kl_divergence is None else [f"{row.kl_divergence:.4f}", f"{row.top1_agreement:.1%}"]
        table.add_row(name, f"{row.perplexity:.3f}", *distances)
    return table
