"""`generate --prompts`: JSON lines in, and the same lines with their answers out."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nibblemoe.cli.asking import AnswerOptions, Encoder
from nibblemoe.cli.text import name_of, opened
from nibblemoe.generation.answer import Answer
from nibblemoe.generation.positions import room_for
from nibblemoe.generation.prompts import stop_tokens


@dataclass(frozen=True)
class Line:
    number: int
    fields: dict[str, Any]
    prompt: list[int]


def read_lines(file: Path, encoder: Encoder) -> list[Line]:
    with opened(file) as stream:
        texts = [(number, text) for number, text in enumerate(stream, 1) if text.strip()]
    lines = []
    for number, text in texts:
        try:
            fields = _fields(text)
            prompt = encoder.prompt(fields["prompt"]) if "prompt" in fields else encoder.messages(fields["messages"])
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{name_of(file)}, line {number}: {error}") from error
        lines.append(Line(number, fields, prompt))
    if not lines:
        raise ValueError(f"{name_of(file)}: has no prompts")
    return lines


def _fields(text: str) -> dict[str, Any]:
    expected = 'expected one JSON object a line, with either "prompt" or "messages"'
    try:
        fields = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{expected}: {error.msg} at column {error.pos + 1}") from error
    fields = {"prompt": fields} if isinstance(fields, str) else fields
    if not isinstance(fields, dict) or ("prompt" in fields) == ("messages" in fields):
        raise ValueError(expected)
    match fields:
        case {"prompt": str(prompt)} if prompt.strip():
            return fields
        case {"prompt": _}:
            raise ValueError('"prompt" must be a string that is not empty')
        case {"messages": [*messages]} if messages and all(map(_is_message, messages)):
            return fields
    raise ValueError('"messages" must be a list of objects, each with a "role" and a "content" that are strings')


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def answer_lines(
    model: Any, encoder: Encoder, lines: list[Line], options: AnswerOptions, limit: int, batch_size: int, compile: bool
) -> Iterator[dict[str, Any]]:
    """In the file's order, a batch at a time."""
    from nibblemoe.integrations.transformers.batch import answer_together
    from nibblemoe.integrations.transformers.kept import KeptDecoder

    ends, alone = stop_tokens(model.generation_config, encoder.tokenizer), KeptDecoder(model, compile=compile)
    for start in range(0, len(lines), batch_size):
        batch = lines[start : start + batch_size]
        prompts, samplings = [line.prompt for line in batch], [options.sampling(start + at) for at in range(len(batch))]
        limits = [room_for(prompt, encoder.positions, limit) for prompt in prompts]
        answers = [Answer(encoder.tokenizer, most, ends, options.stop or ()) for most in limits]
        if batch_size == 1:
            list(answers[0].read(alone.stream(prompts[0], limits[0], samplings[0])))
        else:
            samplers = [sampling.sampler(prompt) for sampling, prompt in zip(samplings, prompts, strict=True)]
            answer_together(model, prompts, samplers, answers)
        for line, answer in zip(batch, answers, strict=True):
            counts = {"prompt_tokens": len(line.prompt), "new_tokens": len(answer.tokens)}
            yield line.fields | {"text": answer.text, "finish_reason": answer.finish_reason} | counts
