"""The tokenizer and chat template that a GGUF file holds.

A file names its rule for splitting text and does not spell it out. transformers' own conversion uses another rule,
in silence, for a name that it lacks, so the rules are listed here and any other is refused.
"""

from __future__ import annotations

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import TokenizersBackend
from transformers.tokenization_utils_base import generate_merges

from nibblemoe.checkpoint.errors import CheckpointError, blaming
from nibblemoe.checkpoint.io import GgufSource
from nibblemoe.checkpoint.io.gguf.config import Keys

_SPECIAL = {2: True, 3: True, 4: False}  # by token_type, of those that are matched whole: unknown, control, added
_NAMED = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
}

_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = _CONTRACTION + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN2, _GPT4 = (
    rf"(?i:{_CONTRACTION})|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
    for digits in (r"\p{N}", r"\p{N}{1,3}")
)
_GPT4O = (
    f"{_LEAD}{_UPPER}*{_LOWER}+(?i:{_CONTRACTION})?|{_LEAD}{_UPPER}+{_LOWER}*(?i:{_CONTRACTION})?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
# By tokenizer.ggml.pre: the patterns that split a text, in turn.
_RULES = {
    "default": [r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"],
    "gpt-2 olmo": [_GPT2],
    "refact smollm starcoder": [r"\p{N}", _GPT2],
    "qwen2": [_QWEN2],
    "dbrx glm4 llama-bpe": [_GPT4],
    "gpt-4o minimax-m2": [_GPT4O],
}
_SPLITS = {name: patterns for names, patterns in _RULES.items() for name in names.split()}
_NFC = ("qwen2", "olmo", "minimax-m2")  # as the models' own tokenizers do
_WHOLE_WORDS = ("llama-bpe", "glm4", "gpt-4o")  # a word that is a token needs no merges
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_ADVICE = "name another with --tokenizer"


def read_tokenizer(source: GgufSource) -> Any:
    keys = Keys(source.metadata, "tokenizer.ggml.", source.name)
    tokens, kinds = keys.each("tokens", str), keys.each("token_type", int)
    if (model := keys.take("model", "none")) in ("none", "no_vocab") or not tokens:
        raise CheckpointError(f"{source.name}: has no tokenizer; name one with --tokenizer")
    if model not in ("gpt2", "llama"):
        raise keys.error("model", f"{model!r} is not a tokenizer that is read (gpt2, llama); {_ADVICE}")
    template = Keys(source.metadata, "tokenizer.", source.name).take("chat_template", "") or None
    with blaming(f"{source.name}: its tokenizer cannot be loaded", Exception):  # the library raises the base class
        vocabulary = {token: index for index, token in enumerate(tokens)}
        starts = model == "llama" or keys.unread.get("pre") == "llama-bpe"
        backend = _byte_level(keys, vocabulary) if model == "gpt2" else _sentencepiece(keys, vocabulary)
        whole = {tokens[index]: _SPECIAL[kind] for index, kind in enumerate(kinds) if kind in _SPECIAL}
        backend.add_tokens([AddedToken(token, normalized=False, special=special) for token, special in whole.items()])
        ids = {name: keys.take(key, int) for name, key in _NAMED.items() if key in keys.unread}
        pieces = ["bos_token"] * keys.take("add_bos_token", starts) + ["$A"]
        pieces += ["eos_token"] * keys.take("add_eos_token", False)
        backend.post_processor = processors.TemplateProcessing(
            [piece for piece in pieces if piece in ("$A", *ids)],
            special_tokens=[{"id": name, "ids": [index], "tokens": [tokens[index]]} for name, index in ids.items()],
        )
        named = {name: tokens[index] for name, index in ids.items()}
        return TokenizersBackend(tokenizer_object=backend, chat_template=template, **named)


def _byte_level(keys: Keys, vocabulary: dict[str, int]) -> Tokenizer:
    if (rule := keys.take("pre", "default")) not in _SPLITS:
        raise keys.error("pre", f"{rule!r} is not a known way to split text ({', '.join(_SPLITS)}); {_ADVICE}")
    merges = [tuple(merge.split(" ")) for merge in keys.each("merges", str)]
    backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=rule in _WHOLE_WORDS))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[rule]]
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*splits, spelling]), decoders.ByteLevel()
    if keys.take("normalizer.nfc", rule in _NFC):
        backend.normalizer = normalizers.NFC()
    if keys.take("normalizer.lowercase", False) or keys.take("normalizer.strip_accents", False):
        raise keys.error("normalizer", f"changes case or accents, which is not done; {_ADVICE}")
    return backend


def _sentencepiece(keys: Keys, vocabulary: dict[str, int]) -> Tokenizer:
    scores = keys.each("scores", float)
    merges = generate_merges(vocabulary, {token: scores[index] for token, index in vocabulary.items()})
    unknown = "<unk>" if "<unk>" in vocabulary else None
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    spaces = int(keys.take("add_space_prefix", True))
    backend.normalizer = normalizers.Sequence([*[normalizers.Prepend(" ")] * spaces, normalizers.Replace(" ", _SPACE)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", spaces)]
    )
    return backend
