import io
import random
from types import SimpleNamespace

import pytest

from nibblemoe.generation import prompts
from nibblemoe.generation.prompts import first_tokens, stop_tokens


def test_every_source_adds_its_stop_tokens():
    sources = [SimpleNamespace(eos_token_id=ids) for ids in (0, None, [5, 7], (7, 9), [[11], [12, 5]])]
    assert stop_tokens(*sources) == {0, 5, 7, 9, 11, 12}
    with pytest.raises(ValueError, match=r"eos_token_id must be .* holds '</s>'"):
        stop_tokens(SimpleNamespace(eos_token_id=["</s>"]))


def test_the_first_tokens_are_those_of_the_whole_text_wherever_it_is_cut(monkeypatch):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    chance, core = random.Random(0), tokenizers.ByteLevelBPETokenizer()
    texts = ["".join(chance.choices(["the", "re", "é", " ", "  ", "\n", "12", "'s"], k=300)) for _ in range(20)]
    core.train_from_iterator(texts, vocab_size=400, show_progress=False)
    tokenizer = transformers.TokenizersBackend(tokenizer_object=tokenizers.Tokenizer.from_str(core.to_str()))
    monkeypatch.setattr(prompts, "_FIRST_READ", 16)
    for text in ["", *texts]:
        for most in 1, chance.randrange(2, 30), chance.randrange(30, 200), 10**12, None:
            stream = io.StringIO(text)
            assert first_tokens(tokenizer, stream.read, most) == core.encode(text).ids[:most]
            assert most != 1 or stream.tell() <= 64
