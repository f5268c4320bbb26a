"""A checkpoint's published tokenizer, or an error.

`AutoTokenizer` nearly always returns something. Without files it knows no words; for a tiktoken file it takes GPT-4's
pattern for splitting text; and a class that it picks by name may set aside all of tokenizer.json but the vocabulary.
"""

import json
import logging
from typing import Any

from tokenizers import Tokenizer
from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig, TokenizersBackend
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from nibblemoe.checkpoint.errors import CheckpointError, blaming
from nibblemoe.checkpoint.io import CONFIG, Folder, GgufSource
from nibblemoe.integrations.transformers.gguf_tokenizer import read_tokenizer

_WHOLE, _SETTINGS, _TIKTOKEN = "tokenizer.json", "tokenizer_config.json", "tiktoken.model"
_VOCABULARIES = (_WHOLE, "tokenizer.model", _TIKTOKEN, "tekken.json", "vocab.json")
_SAMPLE = "It's 12345 o'clock, McCoy:\n\n\tf(x_1)  # naïve 你好World 🙂"

_log = logging.getLogger("nibblemoe")


def load_tokenizer(source: Folder, *, trust_remote_code: bool = False) -> Any:
    """With `trust_remote_code`, the tokenizer's own Python file runs if it has one. The model's never does."""
    if isinstance(source, GgufSource):
        return read_tokenizer(source)
    settings, config = source.read_json(_SETTINGS) or {}, source.read_json(CONFIG) or {}
    source.fetch("chat_template.jinja")  # transformers would take a failed download for a missing file
    code, whole = _own_code(settings) or _own_code(config), source.fetch(_WHOLE)
    place = {"pretrained_model_name_or_path": source.name, "revision": getattr(source, "commit", None)}
    needs_code = CheckpointError(
        f"{source.name}: its tokenizer is defined by its own code, {code}; "
        "allow that to run with --trust-remote-code, or name another with --tokenizer"
    )
    with blaming(f"{source.name}: its tokenizer cannot be loaded", Exception):  # the library raises the base class
        if code and trust_remote_code:
            return _without_marks(get_class_from_dynamic_module(code, **place).from_pretrained(**place))
        if code and not whole:
            raise needs_code
        if not settings and not any(map(source.fetch, _VOCABULARIES)):
            raise _missing(source, "tokenizer")
        if code:
            tokenizer = TokenizersBackend.from_pretrained(**place)
        else:
            tokenizer = AutoTokenizer.from_pretrained(**place, config=_naming(config, source), trust_remote_code=False)
        if _has_default_pattern(tokenizer) and (not whole or source.fetch(_TIKTOKEN)):
            raise needs_code if code else _missing(source, "tokenizer, only a tiktoken vocabulary")
        if whole and not _agree(tokenizer, Tokenizer.from_file(str(whole))):
            _log.warning("%s: using %s, which %s departs from", source.name, _WHOLE, type(tokenizer).__name__)
            tokenizer = TokenizersBackend.from_pretrained(**place, **tokenizer.special_tokens_map)
        if not whole and source.fetch("vocab.json") and not source.fetch("merges.txt"):
            raise _missing(source, "whole tokenizer, since merges.txt is missing")
        if len(tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens) - _added(tokenizer)) < 2:
            raise _missing(source, "tokenizer with a vocabulary")
    if code:
        _log.warning("%s: using %s; its tokenizer's own code needs --trust-remote-code", source.name, _WHOLE)
    return _without_marks(tokenizer)


def _without_marks(tokenizer: Any) -> Any:
    """transformers takes a template file's byte-order mark for text, which would then begin every prompt."""
    if isinstance(template := tokenizer.chat_template, str):
        tokenizer.chat_template = template.removeprefix("\ufeff")
    elif template:
        tokenizer.chat_template = {name: each.removeprefix("\ufeff") for name, each in template.items()}
    return tokenizer


def _missing(source: Folder, what: str) -> CheckpointError:
    return CheckpointError(f"{source.name}: has no {what}; name one with --tokenizer")


def _own_code(settings: dict[str, Any]) -> str | None:
    """A class, as "module.Name". Of a slow and a fast one, the fast."""
    named = settings.get("auto_map")
    named = named.get("AutoTokenizer") if isinstance(named, dict) else named
    return next(filter(None, reversed(named)), None) if isinstance(named, list) else named


def _naming(config: dict[str, Any], source: Folder) -> PreTrainedConfig:
    """All that the choice of a class depends on, so that transformers does not read config.json for itself."""
    kind = str(config.get("model_type"))
    named = CONFIG_MAPPING[kind]() if kind in CONFIG_MAPPING else PreTrainedConfig()
    named.model_type, named.name_or_path, named.tokenizer_class = kind, source.name, config.get("tokenizer_class")
    return named


def _has_default_pattern(tokenizer: Any) -> bool:
    splitter = tokenizer.backend_tokenizer.pre_tokenizer if isinstance(tokenizer, TokenizersBackend) else None
    return splitter is not None and json.dumps(TikTokenConverter().pattern) in splitter.__getstate__().decode()


def _agree(tokenizer: Any, published: Tokenizer) -> bool:
    published.no_truncation()
    published.no_padding()
    ids = published.encode(_SAMPLE, add_special_tokens=False).ids
    return tokenizer.encode(_SAMPLE, add_special_tokens=False) == ids


def _added(tokenizer: Any) -> set[str]:
    return set(tokenizer.get_added_vocab()) if isinstance(tokenizer, TokenizersBackend) else set()
