"""`nibblemoe chat`: a conversation in the terminal."""

import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Annotated

import typer

from nibblemoe.cli import models
from nibblemoe.cli.asking import AnswerOptions, Encoder, Messages
from nibblemoe.cli.options import grouped, note, option, require, within
from nibblemoe.cli.text import opened
from nibblemoe.generation.answer import Answer
from nibblemoe.generation.positions import room_for
from nibblemoe.generation.prompts import stop_tokens


@grouped
def chat(
    invocation: typer.Context,
    options: models.DecodingOptions,
    asking: AnswerOptions,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in one answer.")] = 2048,
    history: Annotated[
        Path | None, option(dir_okay=False, metavar="FILE", help="Keep what you type here, for later chats.")
    ] = None,
) -> None:
    """Talk with a model. Its cache is kept, so a turn costs only its new tokens.

    Ctrl-C stops an answer, /clear starts again, and /exit or Ctrl-D ends the chat. The arrow keys and Ctrl-R bring
    back earlier messages. From a pipe, each line is a message.

    \b
    Example:
      nibblemoe chat granite-nvfp4 --system "Answer in one sentence."
    """
    subject = models.Subject(options)
    words, positions = subject.tokenizer(), subject.positions
    if not words.chat_template:
        raise ValueError(f"{options.tokenizer or options.model}: has no chat template; `generate` continues a text")
    encoder, lines = Encoder(words, positions, asking.system), _typed(history) if sys.stdin.isatty() else _piped()
    limit = within(invocation, "max_new_tokens", positions and positions - 1, f"the model has {positions} positions")
    asking.sampling()  # for its checks

    from nibblemoe.integrations.transformers.kept import KeptDecoder

    model = subject.load(options.precision)
    decoder, ends = KeptDecoder(model, compile=options.compile, reuse=True), stop_tokens(model.generation_config, words)
    messages: Messages = []
    numbers = count()
    for line in filter(str.strip, lines):
        if line.strip() == "/exit":
            return
        if line.strip() == "/clear":
            messages = []
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            prompt = encoder.messages(asked)
        except ValueError as error:
            if not sys.stdin.isatty():
                raise
            note(f"{error}. The message is left out; /clear starts again")
            continue
        answer = Answer(words, room_for(prompt, positions, limit), ends, asking.stop or ())
        _show(answer.read(decoder.stream(prompt, answer.limit, asking.sampling(next(numbers)))))
        if answer.ended_by == "length":
            cause = "--max-new-tokens" if answer.limit == max_new_tokens else f"the model's {positions} positions"
            note(f"the answer was cut at {cause}")
        if answer.text or answer.ended_by:
            messages = [*asked, {"role": "assistant", "content": answer.text}]


def _typed(history: Path | None) -> Iterator[str]:
    require("transformers", "chat in a terminal", "prompt_toolkit")
    from prompt_toolkit import PromptSession
    from prompt_toolkit.history import FileHistory

    if history is not None:
        history.touch(0o600)
    session: PromptSession[str] = PromptSession("> ", history=None if history is None else FileHistory(history))

    def lines() -> Iterator[str]:
        note("Ctrl-C stops an answer, /clear starts again, and Ctrl-D ends the chat")
        while True:
            try:
                yield session.prompt()
            except KeyboardInterrupt:
                continue
            except EOFError:
                return

    return lines()


def _piped() -> Iterator[str]:
    with opened(Path("-")) as stream:
        yield from (line.removesuffix("\n") for line in stream)


def _show(pieces: Iterable[str]) -> None:
    with _asked_to_stop() as asked:
        for piece in pieces:
            print(piece, end="", flush=True)
            if asked.is_set():
                break
    print(flush=True)


@contextmanager
def _asked_to_stop() -> Iterator[threading.Event]:
    """The first Ctrl-C waits for the token in progress, which keeps the cache whole. A second one does not."""
    asked = threading.Event()

    def interrupt(number: int, frame: object) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()

    previous = signal.signal(signal.SIGINT, interrupt)
    try:
        with suppress(KeyboardInterrupt):
            yield asked
    finally:
        signal.signal(signal.SIGINT, previous)
