from types import SimpleNamespace

from nibblemoe.generation.prompts import stop_tokens


def test_every_source_adds_its_stop_tokens():
    assert stop_tokens(*(SimpleNamespace(eos_token_id=ids) for ids in (0, None, [5, 7], (7, 9)))) == {0, 5, 7, 9}
