"""`nibblemoe eval`: perplexity on a text, and the distance from a baseline, for each precision."""

import gc
import json
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Annotated, Any

import torch
import typer
from rich.console import Console
from rich.table import Column, Table
from safetensors.torch import load, save

from nibblemoe.cli import models
from nibblemoe.cli.options import DTYPES, choice, grouped, option, within
from nibblemoe.cli.progress import progress_bar
from nibblemoe.cli.text import opened
from nibblemoe.generation.prompts import first_tokens
from nibblemoe.layers.checks import PRECISIONS
from nibblemoe.measure.quality import Quality, cut_windows, predict, score

_BASELINE = "baseline"


@grouped
def evaluate(
    invocation: typer.Context,
    options: models.ModelOptions,
    text: Annotated[Path, option(exists=True, dir_okay=False, metavar="FILE", help="The text, in UTF-8.")],
    baseline: Annotated[str | None, option(help="A checkpoint to compare with, such as the 16-bit original.")] = None,
    precision: Annotated[
        list[str] | None, option(metavar="P,P,...", help=f"One row each, of {', '.join(PRECISIONS)}; w4a16 by default.")
    ] = None,
    context: Annotated[int, typer.Option(min=2, help="Tokens in each window of the text.")] = 512,
    max_tokens: Annotated[int | None, option(min=2, help="Use only the text's first tokens.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Measure perplexity on a text and, with --baseline, KL divergence and top-1 agreement.

    One model is in memory at a time; the baseline's logits wait in a temporary file.

    \b
    Examples:
      nibblemoe eval granite-nvfp4 --text book.txt --max-tokens 2048
      nibblemoe eval granite-nvfp4 --text book.txt --precision w4a16,w4a4 \\
          --baseline ibm-granite/granite-3.1-1b-a400m-instruct
    """
    names = [name.strip() for given in precision or ["w4a16"] for name in given.split(",")]
    precisions = list(dict.fromkeys(choice(name, PRECISIONS, "--precision") for name in names))
    subject = models.Subject(options)
    limits = {"the model": subject.positions, "the baseline": baseline and models.positions_of(baseline)}
    if stated := [(most, whose) for whose, most in limits.items() if isinstance(most, int)]:
        most, whose = min(stated)
        context = within(invocation, "context", most, f"{whose} has {most} positions")
    windows, dtype = _windows(subject.tokenizer(), text, context, max_tokens), subject.dtype

    results: dict[str, Quality] = {}
    with tempfile.TemporaryFile() as file:  # it has no name, so it is gone however the process ends
        kept = _KeptLogits(file)
        if baseline is not None:
            logits = predict(models.load_baseline(baseline, subject.device, DTYPES[dtype]), windows)
            results[_BASELINE] = _score(_BASELINE, windows, map(kept.add, logits))
        for name in precisions:
            gc.collect()  # a model refers to itself, so the last one may still be there
            logits = predict(subject.load(name), windows)
            results[name] = _score(name, windows, logits, None if baseline is None else kept)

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
    with opened(file) as stream:
        tokens = first_tokens(words, stream.read, most)
    # A model that is trained with a first token of its own needs it in every window.
    start = [token for token in words("").input_ids[:1] if token == words.bos_token_id]
    if not (windows := cut_windows(tokens, length, start)):
        raise ValueError(f"{file}: has {len(tokens)} tokens, which is too few to predict one from another")
    return windows


class _KeptLogits:
    """Each window's logits, one after another in a file."""

    def __init__(self, file: IO[bytes]):
        self._file, self._sizes = file, list[int]()

    def add(self, logits: torch.Tensor) -> torch.Tensor:
        try:
            self._sizes.append(self._file.write(save({"logits": logits.contiguous()})))
            self._file.flush()
        except OSError as error:
            with suppress(OSError):  # or closing it would fail again, in other words
                self._file.close()
            cause = f"cannot hold the baseline's logits: {error.strerror}; lower --max-tokens, or set TMPDIR"
            raise OSError(f"{tempfile.gettempdir()}: {cause}") from error
        return logits

    def __iter__(self) -> Iterator[torch.Tensor]:
        self._file.seek(0)
        return (load(self._file.read(size))["logits"] for size in self._sizes)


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
        table.add_row(name, format(row.perplexity, ".3f" if row.perplexity < 1e9 else ".3e"), *distances)
    return table
