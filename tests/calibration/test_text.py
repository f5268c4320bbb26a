import copy
import json

import pytest
import torch

pytest.importorskip("transformers")

from nibblemoe.calibration.text import encode
from tests.calibration.builders import calibrate, windows_of

CHAT = [{"role": "user", "content": "w1 " * 200}, {"role": "assistant", "content": "w2 " * 200}]


def test_a_long_file_is_sampled_all_over_by_the_seed(tiny, tmp_path):
    (file := tmp_path / "long.txt").write_text("".join(f"w{word} " * 1000 for word in range(40)))
    first, again, other = (windows_of(tiny.original, file, tiny.tokenizer, 8192, seed) for seed in (0, 0, 1))
    assert first.shape == (16, 512)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert first[:, 0].eq(tiny.tokenizer.bos_token_id).all()
    assert first[:, 1:].min() > 5  # no word was cut in two
    assert first.max() > 36


@pytest.mark.parametrize("name", ["chat.jsonl", "chat.txt"])
@pytest.mark.parametrize("record", [{"messages": CHAT, "id": 1}, CHAT])
def test_messages_go_through_the_chat_template(record, name, tiny, tmp_path):
    (tmp_path / name).write_text("\r\n\r\n".join([json.dumps(record)] * 2), "utf-8-sig", newline="")
    words = tiny.tokenizer.convert_ids_to_tokens(windows_of(tiny.original, tmp_path / name, tiny.tokenizer)[0])
    assert words[:403] == ["<s>", "user", *["w1"] * 200, "assistant", *["w2"] * 200]


def test_a_mark_line_endings_or_json_change_no_token(tiny, text, tmp_path):
    (tmp_path / "marked.txt").write_text(text.read_text() + "\r\n", "utf-8-sig")
    (tmp_path / "text.jsonl").write_text(json.dumps({"text": text.read_text()}))
    for name in "marked.txt", "text.jsonl":
        assert torch.equal(*(windows_of(tiny.original, file, tiny.tokenizer) for file in (text, tmp_path / name)))


def test_a_template_is_not_told_todays_date(tiny):
    tokenizer = copy.deepcopy(tiny.tokenizer)
    tokenizer.chat_template = "{{ 'w1' if strftime_now('%Y').endswith('2025') else 'w2' }}"
    assert encode(tokenizer, CHAT) == tokenizer.convert_tokens_to_ids(["w1"])


@pytest.mark.parametrize(
    ("name", "content", "saying"),
    [
        ("a.txt", b"", "a.txt: is empty"),
        ("a.txt", b"\xef\xbb\xbf \n", "a.txt: is empty"),
        ("a.txt", b"w1 " * 511, "a.txt: has 511 tokens, and calibration needs 512"),
        ("a.txt", "w1 é".encode("latin-1"), "a.txt: is not UTF-8"),
        ("a.txt", "w1 w2".encode("utf-16"), "a.txt: is not UTF-8"),
        ("a.txt", "w1 w2".encode("utf-16-le"), "a.txt: is not UTF-8"),
        ("a.txt", b'{"text": "w1"}\n{"text": "w', "a.txt, line 2: expected one JSON object a line"),
        ("a.jsonl", b'{"question": "w1"}', 'line 1: expected one JSON object a line, with "messages" or "text"'),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', 'line 1: "messages" must be a list of objects'),
        ("a.jsonl", b'[{"role": "human", "content": "w1"}]', "line 1: the chat template knows no role 'human'"),
        ("a.jsonl", b'{"text": "\\ud800"}', "line 1: the text: is not UTF-8"),
        ("a.txt", None, "a.txt: the calibration text cannot be read"),
    ],
)
def test_a_bad_text_is_refused_before_anything_is_written(name, content, saying, tiny, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises((ValueError, OSError), match=saying):
        calibrate(tiny.original, tmp_path / "out", tmp_path / name)
    assert not list(tmp_path.glob("out*"))
