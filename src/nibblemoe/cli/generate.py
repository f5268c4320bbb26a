"""`nibblemoe generate`: stream a model's answer, and report its speed and memory."""

import json
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.filesize import decimal

from nibblemoe.cli import models
from nibblemoe.cli.options import device_name, grouped, option, within
from nibblemoe.cli.text import checked, opened, prompt_tokens
from nibblemoe.generation.prompts import chat_text, stop_tokens
from nibblemoe.measure.memory import peak_gpu_bytes, peak_host_bytes


@dataclass(frozen=True)
class Outcome:
    model: str
    device: str
    text: str
    prompt_tokens: int
    new_tokens: int
    first_token_seconds: float | None
    tokens_per_second: float | None  # after the first, which also waits for the prompt and any compilation
    peak_host_bytes: int | None
    peak_gpu_bytes: int | None


@grouped
def generate(
    invocation: typer.Context,
    options: models.DecodingOptions,
    prompt: Annotated[str, typer.Argument(help="The user's message; - reads standard input.", show_default=False)],
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Stop after this many tokens.")] = 256,
    system: Annotated[str | None, option(help="A system message to put before it.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue PROMPT as it is, without the chat template.")] = False,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.0,
    top_k: Annotated[int, typer.Option(min=0, help="Draw from this many tokens; 0 for all.")] = 0,
    top_p: Annotated[float, typer.Option(min=0, max=1, help="Draw from this much of the probability.")] = 1.0,
    seed: Annotated[int | None, option(min=0, max=2**32 - 1, help="Of the draws.")] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the text and the figures as JSON, at the end.")
    ] = False,
) -> None:
    """Stream a model's answer to PROMPT, then print tokens a second and peak memory on standard error.

    PROMPT goes through the model's chat template, if it has one. On a GPU, each token after the first replays one
    CUDA graph over a static cache.

    \b
    Examples:
      nibblemoe generate granite-nvfp4 "What is the capital of France?"
      nibblemoe generate granite-nvfp4 "Once upon a time" --raw --temperature 0.8 --seed 1
    """
    subject = models.Subject(options)
    words, where, positions = subject.tokenizer(), subject.device, subject.positions
    if prompt == "-":
        with opened(Path(prompt)) as stdin:
            prompt = stdin.read()
    ids = _encode(words, checked(prompt, "PROMPT"), system and checked(system, "--system"), raw, positions)
    reason = f"the prompt takes {len(ids)} of the model's {positions} positions"
    max_new_tokens = within(invocation, "max_new_tokens", positions and positions - len(ids), reason)

    from nibblemoe.generation.sampling import sampler
    from nibblemoe.integrations.transformers.decode import stream_tokens

    sampling: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    sampler(**sampling)  # for its checks
    loaded = subject.load(options.precision)
    stop = stop_tokens(loaded.generation_config, words)
    stream = stream_tokens(loaded, ids, max_new_tokens=max_new_tokens, stop=stop, compile=options.compile, **sampling)
    tokens, seconds = _follow(stream, None if as_json else words)
    outcome = Outcome(
        model=str(subject),
        device=device_name(where),
        text=words.decode(tokens, skip_special_tokens=True),
        prompt_tokens=len(ids),
        new_tokens=len(tokens),
        first_token_seconds=seconds[0] if tokens else None,
        tokens_per_second=(len(tokens) - 1) / (seconds[-1] - seconds[0]) if tokens[1:] else None,
        peak_host_bytes=peak_host_bytes(),
        peak_gpu_bytes=peak_gpu_bytes(where),
    )
    typer.echo(json.dumps(asdict(outcome), indent=2) if as_json else _report(outcome), err=not as_json)


def _encode(words: Any, prompt: str, system: str | None, raw: bool, positions: int | None) -> list[int]:
    if not prompt.strip():
        raise typer.BadParameter("it is empty", param_hint="PROMPT")
    if raw or not words.chat_template:
        if system is not None:
            cause = "--raw leaves that out" if raw else "this tokenizer has none"
            raise typer.BadParameter(f"it needs a chat template, and {cause}", param_hint="--system")
        return prompt_tokens(words, prompt, positions, special=True)
    turns = [("user", prompt)] if system is None else [("system", system), ("user", prompt)]
    try:
        text = chat_text(words, [{"role": role, "content": content} for role, content in turns])
    except ValueError as error:
        raise ValueError(f"{error}; --raw leaves it out") from error
    return prompt_tokens(words, text, positions, special=False)


def _follow(stream: Iterable[int], words: Any) -> tuple[list[int], list[float]]:
    """The tokens and when each came. Given a tokenizer, their text is printed as soon as a word is whole."""
    from transformers import TextStreamer

    printer = None if words is None else TextStreamer(words, skip_special_tokens=True)
    start, tokens, seconds = time.perf_counter(), [], []
    for token in stream:
        tokens.append(token)
        seconds.append(time.perf_counter() - start)
        if printer:
            printer.put(torch.tensor([token]))
    if printer:
        printer.end()
    return tokens, seconds


def _report(outcome: Outcome) -> str:
    speed = f"{outcome.new_tokens} tokens after a prompt of {outcome.prompt_tokens}"
    if outcome.first_token_seconds is not None:
        speed += f": the first in {outcome.first_token_seconds:.2f} s"
    if outcome.tokens_per_second is not None:
        speed += f", then {outcome.tokens_per_second:.1f} tokens/s"
    peaks = {"GPU": outcome.peak_gpu_bytes, "host": outcome.peak_host_bytes}
    memory = ", ".join(f"{decimal(size)} on the {place}" for place, size in peaks.items() if size is not None)
    return f"\n{speed} ({outcome.device})" + (f"\nPeak memory: {memory}" if memory else "")
