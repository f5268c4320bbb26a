"""Text that the user gives: arguments, files and standard input. All of it is UTF-8."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import typer

from nibblemoe.generation.prompts import first_tokens


@contextmanager
def opened(file: Path) -> Iterator[IO[str]]:
    """A file, or for - standard input."""
    try:
        if str(file) == "-":
            yield typer.get_text_stream("stdin", encoding="utf-8-sig", errors="strict")
        else:
            with file.open(encoding="utf-8-sig") as stream:
                yield stream
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 20]
        raise ValueError(f"{name_of(file)}: is not UTF-8 text: {error.reason} in {near!r}") from error


def name_of(file: Path) -> str:
    return "standard input" if str(file) == "-" else str(file)


def checked(text: str, name: str) -> str:
    """Python keeps an argument's undecodable bytes, and JSON's halves of characters, as surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name}: is not UTF-8 text, at character {error.start + 1}") from error
    return text


def prompt_tokens(tokenizer: Any, text: str, positions: int | None, *, special: bool) -> list[int]:
    """Those of a prompt that leaves room for an answer. One that is far too long is not tokenised to its end."""
    tokens = first_tokens(tokenizer, io.StringIO(checked(text, "the prompt")).read, positions, special=special)
    if len(tokens) == positions:
        raise ValueError(f"the prompt is too long: it and the answer must fit in the model's {positions} positions")
    if not tokens:
        raise ValueError("the prompt has no tokens")
    return tokens
