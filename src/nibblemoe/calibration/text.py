"""A file of plain text, or of JSON lines, as windows of tokens."""

from __future__ import annotations

import hashlib
import json
import random
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from nibblemoe.calibration.streamed import StreamedModel
from nibblemoe.generation.prompts import chat_text, utf8

Messages = list[dict[str, Any]]

_WINDOW = 512
_PASSAGE = re.compile(r".{1,2048}\S{0,64}", re.DOTALL)  # about a window, to the end of a word
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_EXPECTED = 'expected one JSON object a line, with "messages" or "text"'
# Some templates state today's date, and the same seed is to give the same files tomorrow.
_ANY_DAY = "{% macro strftime_now(format) %}1 January 2025{% endmacro %}"


class FileText:
    """Passages or conversations in a random order, end to end, of which only as many as are needed are tokenised."""

    def __init__(self, file: Path, model: StreamedModel, tokenizer: Any, least: int, most: int, seed: int):
        self.name, tokens = str(file), list[int]()
        pieces = list(_pieces(file))
        random.Random(seed).shuffle(pieces)
        for line, piece in pieces:
            if len(tokens) >= most:
                break
            with _at(file, line):
                tokens += encode(tokenizer, piece)
        if len(tokens) < least:
            raise ValueError(
                f"{file}: has {len(tokens)} tokens, and calibration needs {least}, or better {most}; "
                'without a text, give "self"'
            )
        check_vocabulary(tokens, model)
        # A model that is trained with a first token of its own needs it in every window.
        start = [token for token in tokenizer("").input_ids[:1] if token == tokenizer.bos_token_id]
        step = min(_WINDOW, model.positions or _WINDOW) - len(start)
        starts = range(0, len(tokens) - step + 1, step)[: most // (step + len(start))]
        self._windows = torch.tensor([start + tokens[at : at + step] for at in starts])
        self.tokens = self._windows.numel()
        self.identity = hashlib.sha256(self._windows.numpy().tobytes()).hexdigest()

    def windows(self) -> torch.Tensor:
        return self._windows


def encode(tokenizer: Any, piece: str | Messages) -> list[int]:
    if not isinstance(piece, str):
        if not tokenizer.chat_template:
            raise ValueError("messages need a chat template, and this tokenizer has none")
        piece = chat_text(tokenizer, piece, chat_template=_ANY_DAY + tokenizer.get_chat_template())
    return tokenizer(utf8(piece, "the text"), add_special_tokens=False, verbose=False).input_ids


def check_vocabulary(tokens: list[int], model: StreamedModel) -> None:
    if max(tokens) >= model.vocabulary:
        raise ValueError(f"the tokenizer gives id {max(tokens)}, and the model has only {model.vocabulary} tokens")


def _pieces(file: Path) -> Iterator[tuple[int, str | Messages]]:
    """Each with the number of its line. The file has JSON lines if its name says so, or its first line is one."""
    text = _read(file)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise ValueError(f'{file}: is empty; without a text, give "self"')
    if file.suffix.lower() not in _JSON_SUFFIXES and not _is_record(lines[0][1]):
        yield from ((0, passage) for passage in _PASSAGE.findall(text))
        return
    for number, line in lines:
        with _at(file, number):
            record = _record(line)
        yield from ((number, piece) for piece in (_PASSAGE.findall(record) if isinstance(record, str) else [record]))


def _read(file: Path) -> str:
    try:
        text = file.expanduser().read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file}: is not UTF-8 text: {error.reason} at byte {error.start}") from error
    except OSError as error:
        raise OSError(f"{str(file)[:200]}: the calibration text cannot be read: {error.strerror}") from error
    if "\0" in text:
        raise ValueError(f"{file}: is not UTF-8 text: it holds NUL bytes, as UTF-16 does")
    return text


def _is_record(line: str) -> bool:
    with suppress(ValueError, RecursionError):
        return bool(_record(line))
    return False


def _record(line: str) -> str | Messages:
    try:
        fields = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"{_EXPECTED}: {error.msg} at column {error.pos + 1}") from error
    match fields:
        case {"messages": [*messages]} | [*messages] if messages and all(map(_is_message, messages)):
            return messages
        case {"messages": _}:
            raise ValueError('"messages" must be a list of objects, each with a "role" and a "content"')
        case {"text": str(text)}:
            return text
    raise ValueError(_EXPECTED)


def _is_message(message: Any) -> bool:
    """A call of a tool may have no content."""
    return (
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and (isinstance(message.get("content"), str | list) or "tool_calls" in message)
    )


@contextmanager
def _at(file: Path, line: int) -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file}{f', line {line}' if line else ''}: {error}") from error
