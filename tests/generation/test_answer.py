import random

import pytest

from nibblemoe.generation.answer import Answer

transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
WORDS = ["a", "ab", "b", " ", "\n", "é", "好", "🙂"]


@pytest.fixture(params=["bytes", "metaspace"])
def tokenizer(request):
    """One splits characters between tokens, and the other drops the space that starts a text."""
    core = tokenizers.ByteLevelBPETokenizer() if request.param == "bytes" else tokenizers.SentencePieceBPETokenizer()
    text = "".join(random.Random(0).choices(WORDS[:5], k=500)) + "é好🙂"
    core.train_from_iterator([text], vocab_size=270, special_tokens=["<end>", "<unk>"], show_progress=False)
    return transformers.TokenizersBackend(tokenizer_object=tokenizers.Tokenizer.from_str(core.to_str()))


def test_the_pieces_are_the_whole_text_up_to_the_first_stop(tokenizer):
    chance, reasons = random.Random(1), set()
    for _ in range(300):
        tokens = [*tokenizer.encode("".join(chance.choices([*WORDS, "<unk>"], k=20))), 0]
        limit, stop = chance.randrange(1, 40), ["".join(chance.choices(WORDS, k=2)) for _ in range(chance.randrange(3))]
        expected, reason = tokenizer.decode(tokens[:limit], skip_special_tokens=True), "length"
        reason = "stop" if limit >= len(tokens) else reason
        for count in range(1, min(limit, len(tokens)) + 1):
            text = tokenizer.decode(tokens[:count], skip_special_tokens=True)
            if found := [text.index(string) for string in stop if string in text]:
                expected, reason = text[: min(found)], "stop"
                break
        answer = Answer(tokenizer, limit, {0}, stop)
        assert ("".join(answer.read(tokens)), answer.text, answer.finish_reason) == (expected, expected, reason)
        reasons.add(answer.ended_by)
    assert reasons == {"token", "string", "length"}


def test_text_comes_at_once_unless_it_may_start_a_stop_string(tokenizer):
    a, b = tokenizer.convert_tokens_to_ids(["a", "b"])
    tokens = iter([b, a, a, b, b, a])
    assert list(Answer(tokenizer, 9, (), ["abb"]).read(tokens)) == ["b", "", "a", "", ""]
    assert list(tokens) == [a]
