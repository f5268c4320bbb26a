"""The ids that start a text, and those that stop it."""

import io
from collections.abc import Callable
from typing import Any

_ROLES = ("system", "user", "assistant", "tool")
_FIRST_READ = 2**16  # characters


def chat_text(tokenizer: Any, messages: list[dict[str, Any]], /, **variables: Any) -> str:
    """The messages, each a role and its content, up to where the model's answer starts."""
    from jinja2 import TemplateError

    # A template passes over what it does not know, without a word.
    template = str(tokenizer.chat_template)
    if "developer" not in template:  # OpenAI's later name for a system message
        messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
    for role in (message["role"] for message in messages):
        if role not in _ROLES and f"'{role}'" not in template.replace('"', "'"):
            raise ValueError(f"the chat template knows no role {role!r}; the usual ones are {', '.join(_ROLES)}")
    if variables.get("tools") and "tools" not in template:
        raise ValueError("the chat template takes no tools")
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **variables)
    except (TemplateError, TypeError) as error:
        raise ValueError(f"the chat template failed: {error}") from error


def prompt_tokens(tokenizer: Any, text: str, positions: int | None, *, special: bool = False) -> list[int]:
    """Those of a prompt that leaves room for an answer. One that is far too long is not tokenised to its end."""
    tokens = first_tokens(tokenizer, io.StringIO(utf8(text, "the prompt")).read, positions, special=special)
    if len(tokens) == positions:
        raise ValueError(f"the prompt is too long: it and the answer must fit in the model's {positions} positions")
    if not tokens:
        raise ValueError("the prompt has no tokens")
    return tokens


def utf8(text: str, name: str) -> str:
    """Refuses surrogates, which is how Python keeps an argument's undecodable bytes and JSON's half characters."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name}: is not UTF-8 text, at character {error.start + 1}") from error
    return text


def first_tokens(tokenizer: Any, read: Callable[[int], str], most: int | None, *, special: bool = False) -> list[int]:
    """The first `most` ids of a text, of which `read(n)` gives the next n characters, and `read(-1)` the rest.

    A cut can change the tokens before it, so the part that is read doubles until those that are wanted stay the same.

    Args:
        special: Add the tokens that the tokenizer puts around a text.
    """
    text, tokens = "", None
    while (more := read(-1 if most is None else max(len(text), _FIRST_READ))) or tokens is None:
        text += more
        before, tokens = tokens, tokenizer(text, add_special_tokens=special, verbose=False).input_ids[:most]
        if tokens == before and len(tokens) == most:
            break
    return tokens


def stop_tokens(*sources: Any) -> set[int]:
    """Of generation configs and tokenizers. A chat model's turn often ends with one that only its tokenizer names."""
    return _ids([source.eos_token_id for source in sources])


def _ids(named: Any) -> set[int]:
    if isinstance(named, list | tuple):
        return set().union(*map(_ids, named))
    if named is not None and type(named) is not int:
        raise ValueError(f"eos_token_id must be a token id or a list of them, and holds {named!r}")
    return set() if named is None else {named}
