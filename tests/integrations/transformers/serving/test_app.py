"""Reasoning and tool calls, from a decoder that says what it is told to. tests/cli/test_serve.py has the rest."""

import json

import pytest
import tokenizers
import torch

import nibblemoe as nm
from nibblemoe.integrations.transformers.kept import KeptDecoder
from tests.checkpoint.builders import MODELS

transformers = pytest.importorskip("transformers", minversion="5.27")
openai, testing = pytest.importorskip("openai"), pytest.importorskip("starlette.testclient")
TEMPLATE = "{{ tools | tojson }}{% for message in messages %}{{ message.content }}{% endfor %}<|im_start|>assistant\n"


@pytest.fixture
def saying(monkeypatch):
    from nibblemoe.integrations.transformers.serving.app import build_app
    from nibblemoe.integrations.transformers.serving.engine import Engine

    letters = [*map(chr, range(33, 123)), "{", "}", " ", "\n"]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    core.decoder = tokenizers.decoders.Fuse()
    words = transformers.TokenizersBackend(tokenizer_object=core, eos_token="<|im_end|>", chat_template=TEMPLATE + "\n")
    words.add_tokens(["<|im_start|>"], special_tokens=True)
    model = nm.load_model(MODELS / "modelopt_nvfp4_qwen3_moe", dtype=torch.float32)
    model.generation_config.eos_token_id = None

    def saying(script, stream, **settings):
        def tokens(*_):
            yield from words.encode(script)
            raise MemoryError("out of memory")

        monkeypatch.setattr(KeptDecoder, "stream", tokens)
        ask = {"model": "m", "messages": [{"role": "user", "content": "hi"}], **settings}
        if not stream:
            (choice,) = client.chat.completions.create(**ask).choices
            return [choice.message], choice.finish_reason
        choices = [chunk.choices[0] for chunk in client.chat.completions.create(**ask, stream=True)]
        return [choice.delta for choice in choices], choices[-1].finish_reason

    with testing.TestClient(build_app(Engine("m", model, words, None))) as http:
        client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", http_client=http, max_retries=0)
        yield saying


def joined(parts, field):
    return "".join(getattr(part, field, None) or "" for part in parts)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("stop", "content"), [(None, "one two three"), ("o th", "one tw"), ("three!", "one two three")]
)
def test_reasoning_is_apart_from_the_content_which_ends_before_a_stop(saying, stream, stop, content):
    parts, reason = saying("<think>hm</think>one two three<|im_end|>", stream, stop=stop)
    assert (joined(parts, "reasoning_content"), joined(parts, "content"), reason) == ("hm", content, "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_call(saying, stream):
    script = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call><|im_end|>'
    parts, reason = saying(script, stream, tools=[{"type": "function", "function": {"name": "add"}}])
    (call,) = (call.function for part in parts for call in part.tool_calls or ())
    assert (call.name, json.loads(call.arguments), reason) == ("add", {"a": 1}, "tool_calls")


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_reaches_the_client_and_the_next_request_is_served(saying, stream):
    with pytest.raises(openai.APIError, match="out of memory"):
        saying("one", stream)
    assert joined(saying("two<|im_end|>", stream)[0], "content") == "two"
