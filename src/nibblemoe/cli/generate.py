"""`nibblemoe generate`: stream a model's answer, and report its speed and memory."""

import json
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from nibblemoe.cli import models
from nibblemoe.cli.asking import AnswerOptions, Encoder
from nibblemoe.cli.options import device_name, grouped, option, within
from nibblemoe.cli.prompt_file import answer_lines, read_lines
from nibblemoe.cli.text import opened
from nibblemoe.generation.answer import Answer
from nibblemoe.generation.prompts import stop_tokens, utf8
from nibblemoe.integrations.transformers.offload import cache_counts, hit_rate
from nibblemoe.measure.memory import peak_gpu_bytes, peak_host_bytes


@dataclass(frozen=True)
class Outcome:
    model: str
    device: str
    text: str
    finish_reason: str
    prompt_tokens: int
    new_tokens: int
    first_token_seconds: float | None
    tokens_per_second: float | None  # after the first, which also waits for the prompt and any compilation
    peak_host_bytes: int | None
    peak_gpu_bytes: int | None
    expert_cache_hit_rate: float | None  # after the first token: the share of chosen experts that were on the GPU


@grouped
def generate(
    invocation: typer.Context,
    options: models.DecodingOptions,
    asking: AnswerOptions,
    prompt: Annotated[
        str | None, typer.Argument(help="The user's message; - reads standard input.", show_default=False)
    ] = None,
    prompts: Annotated[
        Path | None,
        option(exists=True, dir_okay=False, allow_dash=True, metavar="FILE", help="JSON lines, in place of PROMPT."),
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="How many of --prompts run at once.")] = 16,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Stop after this many tokens.")] = 256,
    raw: Annotated[bool, typer.Option("--raw", help="Continue PROMPT as it is, without the chat template.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the text and the figures as JSON, at the end.")
    ] = False,
) -> None:
    """Stream a model's answer to PROMPT, then print tokens a second and peak memory on standard error.

    PROMPT goes through the model's chat template, if it has one. On a GPU, each token after the first replays one
    CUDA graph. Each line of --prompts has a "prompt" or "messages", and is printed again with
    its answer as "text".

    \b
    Examples:
      nibblemoe generate granite-nvfp4 "What is the capital of France?"
      nibblemoe generate granite-nvfp4 "Once upon a time" --raw --temperature 0.8 --seed 1
      nibblemoe generate granite-nvfp4 --prompts questions.jsonl > answers.jsonl
    """
    if (prompt is None) == (prompts is None):
        raise typer.BadParameter("give either it or --prompts", param_hint="PROMPT")
    if prompts and options.compile and batch_size > 1:
        raise typer.BadParameter("with --prompts it needs --batch-size 1", param_hint="--compile")
    subject = models.Subject(options)
    encoder = Encoder(subject.tokenizer(), subject.positions, asking.system, raw)
    asking.sampling()  # for its checks

    def room_after(ids: list[int], whose: str) -> int:
        reason = f"{whose} takes {len(ids)} of the model's {subject.positions} positions"
        return within(invocation, "max_new_tokens", subject.positions and subject.positions - len(ids), reason)

    if prompts is None:
        ids = encoder.prompt(_text_of(prompt or ""))
        limit = room_after(ids, "the prompt")
        outcome = _answer(subject, options, asking, encoder, ids, limit, show=not as_json)
        typer.echo(json.dumps(asdict(outcome), indent=2) if as_json else _report(outcome), err=not as_json)
        return
    lines = read_lines(prompts, encoder)
    longest = max(lines, key=lambda line: len(line.prompt))
    room_after(longest.prompt, f"line {longest.number}")
    model, start, tokens = subject.load(options.precision), time.perf_counter(), 0
    counts = cache_counts(model)
    for result in answer_lines(model, encoder, lines, asking, max_new_tokens, batch_size, options.compile):
        typer.echo(json.dumps(result))
        tokens += result["new_tokens"]
    speed = f"{tokens / (time.perf_counter() - start):.1f} tokens/s ({device_name(subject.device)})"
    typer.echo(f"{tokens} tokens for {len(lines)} prompts, at {speed}{_found(hit_rate(model, counts))}", err=True)


def _text_of(prompt: str) -> str:
    if prompt == "-":
        with opened(Path(prompt)) as stdin:
            prompt = stdin.read()
    if not prompt.strip():
        raise typer.BadParameter("it is empty", param_hint="PROMPT")
    return utf8(prompt, "PROMPT")


def _answer(
    subject: models.Subject,
    options: models.DecodingOptions,
    asking: AnswerOptions,
    encoder: Encoder,
    prompt: list[int],
    limit: int,
    show: bool,
) -> Outcome:
    from nibblemoe.integrations.transformers.decode import stream_tokens

    model, words = subject.load(options.precision), encoder.tokenizer
    answer = Answer(words, limit, stop_tokens(model.generation_config, words), asking.stop or ())
    draws = {name: getattr(asking, name) for name in ("temperature", "top_k", "top_p", "seed", "repetition_penalty")}
    stream = stream_tokens(model, prompt, max_new_tokens=limit, stop=(), compile=options.compile, **draws)
    start, seconds, counts = time.perf_counter(), [], None
    for piece in answer.read(stream):
        seconds.append(time.perf_counter() - start)
        if len(seconds) == 1:
            counts = cache_counts(model)
        if show:
            print(piece, end="\n" if answer.ended_by else "", flush=True)
    count = len(answer.tokens)
    return Outcome(
        model=str(subject),
        device=device_name(subject.device),
        text=answer.text,
        finish_reason=answer.finish_reason,
        prompt_tokens=len(prompt),
        new_tokens=count,
        first_token_seconds=seconds[0] if count else None,
        tokens_per_second=(count - 1) / (seconds[count - 1] - seconds[0]) if count > 1 else None,
        peak_host_bytes=peak_host_bytes(),
        peak_gpu_bytes=peak_gpu_bytes(subject.device),
        expert_cache_hit_rate=hit_rate(model, counts),
    )


def _found(rate: float | None) -> str:
    return "" if rate is None else f", with {rate:.0%} of the experts found on the GPU"


def _report(outcome: Outcome) -> str:
    speed = f"{outcome.new_tokens} tokens after a prompt of {outcome.prompt_tokens}"
    if outcome.first_token_seconds is not None:
        speed += f": the first in {outcome.first_token_seconds:.2f} s"
    if outcome.tokens_per_second is not None:
        speed += f", then {outcome.tokens_per_second:.1f} tokens/s"
    speed += _found(outcome.expert_cache_hit_rate)
    peaks = {"GPU": outcome.peak_gpu_bytes, "host": outcome.peak_host_bytes}
    memory = ", ".join(f"{decimal(size)} on the {place}" for place, size in peaks.items() if size is not None)
    return f"\n{speed} ({outcome.device})" + (f"\nPeak memory: {memory}" if memory else "")
