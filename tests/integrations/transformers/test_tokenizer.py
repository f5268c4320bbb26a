import json

import pytest
import tokenizers
import transformers
from transformers.convert_slow_tokenizer import TikTokenConverter

from nibblemoe import CheckpointError
from nibblemoe.checkpoint.io import open_source
from nibblemoe.integrations.transformers.tokenizer import load_tokenizer

TEXT = "the cat sat on the mat"
OWN_CODE = {"tokenizer_class": "TikTokenTokenizer", "auto_map": {"AutoTokenizer": ["own.TikTokenTokenizer", None]}}
CODE = """
import pathlib
from transformers import ByT5Tokenizer

pathlib.Path({mark!r}).touch()

class TikTokenTokenizer(ByT5Tokenizer):
    pass
"""


@pytest.fixture(scope="module")
def core():
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([TEXT] * 2, vocab_size=280, special_tokens=["</s>", "<unk>"], show_progress=False)
    return tokenizers.Tokenizer.from_str(trained.to_str())


def load(folder, files, **options):
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return load_tokenizer(open_source(folder), **options)


@pytest.mark.parametrize("kind", ["kimi_k2", "kimi_k25", "kimi_linear", "deepseek_v3", "minimax_m2"])
def test_a_tokenizers_own_code_is_neither_run_unasked_nor_replaced(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    files = {"config.json": {"model_type": kind}, "tokenizer_config.json": OWN_CODE, "tiktoken.model": "YQ== 0\n"}
    files["own.py"] = CODE.format(mark=str(tmp_path / "ran"))
    with pytest.raises(CheckpointError, match=r"own code, own\.TikTokenTokenizer; .*--trust-remote-code"):
        load(tmp_path, files)
    assert not (tmp_path / "ran").exists()
    assert load(tmp_path, files, trust_remote_code=True).encode("a", add_special_tokens=False) == [ord("a") + 3]
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(("settings", "named"), [(OWN_CODE, "own code"), ({}, "only a tiktoken vocabulary")])
def test_nor_is_a_saved_conversion_with_a_guessed_pattern_taken(core, tmp_path, settings, named):
    converted = tokenizers.Tokenizer.from_str(core.to_str())
    converted.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(TikTokenConverter().pattern), "isolated")
    files = {"tokenizer.json": converted.to_str(), "tokenizer_config.json": settings, "tiktoken.model": "YQ== 0\n"}
    with pytest.raises(CheckpointError, match=named):
        load(tmp_path, files)


@pytest.mark.parametrize(
    "files",
    [
        {},
        *({"tokenizer_config.json": {"tokenizer_class": f"{name}Tokenizer"}} for name in ("Llama", "Qwen2", "T5", "X")),
        {"tokenizer_config.json": {"added_tokens_decoder": {at: {"content": f"<{at}>"} for at in range(5)}}},
        {"vocab.json": {"a": 0, "b": 1, "ab": 2}},
    ],
)
@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "unknown"])
def test_an_empty_or_partial_tokenizer_is_an_error(files, kind, tmp_path):
    with pytest.raises(CheckpointError, match=r": (has no .*tokenizer|its tokenizer cannot be loaded)"):
        load(tmp_path, files | {"config.json": {"model_type": kind}})


@pytest.mark.parametrize(
    ("settings", "warned"),
    [
        ({"tokenizer_class": "PreTrainedTokenizerFast"}, ""),
        ({"tokenizer_class": "GPT2Tokenizer"}, ""),
        ({"tokenizer_class": "LlamaTokenizerFast"}, None),  # which depends on the version
        ({"tokenizer_class": "GemmaTokenizer"}, "GemmaTokenizer departs"),
        (OWN_CODE, "needs --trust-remote-code"),
    ],
)
def test_tokenizer_json_wins_over_the_name_of_a_class(core, tmp_path, caplog, settings, warned):
    files = {"tokenizer.json": core.to_str(), "tokenizer_config.json": settings | {"eos_token": "</s>"}}
    tokenizer = load(tmp_path, files | {"config.json": '\ufeff{"model_type": "qwen3_moe"}'})
    assert (tokenizer.encode(TEXT, add_special_tokens=False), tokenizer.eos_token_id) == (core.encode(TEXT).ids, 0)
    assert warned is None or (warned in caplog.text if warned else not caplog.text)


@pytest.mark.parametrize("others", [[], ["additional_chat_templates/tool_use.jinja"]])
def test_a_templates_byte_order_mark_is_no_part_of_a_prompt(others, core, tmp_path):
    (tmp_path / "additional_chat_templates").mkdir()
    files = dict.fromkeys(["chat_template.jinja", *others], "\ufeff{{ messages[0].content }}")
    tokenizer = load(tmp_path, files | {"tokenizer.json": core.to_str(), "config.json": {"model_type": "qwen3_moe"}})
    for tools in None, []:
        assert tokenizer.apply_chat_template([{"role": "user", "content": TEXT}], tools, tokenize=False) == TEXT
