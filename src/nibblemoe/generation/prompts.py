"""The ids that start a text, and those that stop it."""

from typing import Any


def chat_prompt(tokenizer: Any, messages: list[dict[str, str]]) -> list[int]:
    """The messages, each a role and its content, up to where the model's answer starts."""
    from jinja2 import TemplateError

    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    except TemplateError as error:
        raise ValueError(f"the chat template failed: {error}") from error


def stop_tokens(*sources: Any) -> set[int]:
    """Of generation configs and tokenizers. A chat model's turn often ends with one that only its tokenizer names."""
    named = [source.eos_token_id for source in sources]
    return {token for ids in named for token in ([ids] if isinstance(ids, int) else ids or [])}
