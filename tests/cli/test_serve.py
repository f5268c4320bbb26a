"""The real command in a process of its own, and the real `openai` client."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

import nibblemoe
from tests.checkpoint.builders import editing_json
from tests.cli.recipes import recipe
from tests.cli.test_generate import EXACTLY, continuation
from tests.cli.test_main import run

openai = pytest.importorskip("openai")
pytest.importorskip("transformers", minversion="5.27")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the client says of the completions API
POSITIONS = 100_000
ENDLESS = {"max_tokens": 90_000, "logit_bias": {"1": -100}}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def server(request, tiny, tmp_path_factory):
    """On a 16-bit model. At the end it is stopped in the middle of an answer."""
    folder = shutil.copytree(tiny.original, tmp_path_factory.mktemp("served") / "model")
    with editing_json(folder / "config.json") as config:
        config["max_position_embeddings"] = POSITIONS
    options = EXACTLY if request.param == "cpu" else ("--device", "cuda", "--dtype", "fp16")
    command = [sys.executable, "-m", "nibblemoe", "serve", str(folder), "--port", "0", *options]
    path = os.pathsep.join([str(Path(nibblemoe.__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[1] for line in process.stderr if (found := re.match(r"Serving .* at (\S+)", line)))
            direct = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=60, http_client=direct)
            served = SimpleNamespace(client=client, name=str(folder), url=url, http=direct)
            yield served
            stream = ask(served, "w1", stream=True, **ENDLESS)
            next(stream)
            process.send_signal(signal.SIGINT)
            with pytest.raises(openai.APIError, match="stopping"):
                list(stream)
            assert "Traceback" not in (log := process.stderr.read()), log
            assert process.wait() == 130
        finally:
            process.kill()


def ask(server, text, **settings):
    messages = [{"role": "user", "content": text}]
    return server.client.chat.completions.create(
        **{"model": server.name, "messages": messages, "max_tokens": 8} | settings
    )


def streamed(server, text, **settings):
    choices = [chunk.choices[0] for chunk in ask(server, text, stream=True, **settings)]
    return "".join(choice.delta.content or "" for choice in choices), choices[-1].finish_reason


def whole(server, text, **settings):
    (choice,) = ask(server, text, **settings).choices
    return choice.message.content, choice.finish_reason


def right(tiny, prompt):
    return continuation(tiny, prompt, tiny.original, quantize="nvfp4", method="search")


def test_four_clients_at_once_each_get_their_own_answer(server, tiny):
    texts = ["w1 w2", "w3", "w4 w5 w6", "w1 w7"]
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda how, text: how(server, text)[0], [streamed, whole] * 2, texts))
    assert got == [right(tiny, f"user {text} assistant") for text in texts]
    assert len(set(got)) == 4


def test_completions_and_their_usage(server, tiny):
    settings = {"model": server.name, "prompt": "w1 w2", "max_tokens": 8}
    got, expected = server.client.completions.create(**settings), right(tiny, "<s> w1 w2")
    assert (got.choices[0].text, got.choices[0].finish_reason, got.usage.total_tokens) == (expected, "length", 11)
    *chunks, last = server.client.completions.create(**settings, stream=True, stream_options={"include_usage": True})
    assert ("".join(chunk.choices[0].text for chunk in chunks), last.usage) == (expected, got.usage)
    assert server.http.post(f"{server.url}/completions", json=settings | {"stream": True}).text.endswith("[DONE]\n\n")


@pytest.mark.parametrize("how", [whole, streamed])
def test_the_settings_are_obeyed(server, tiny, how):
    text = right(tiny, "user w1 w2 assistant")
    stop = " ".join(text.split()[3:5])[1:]
    assert how(server, "w1 w2", stop=stop) == (text[: text.index(stop)], "stop")
    assert how(server, [{"type": "text", "text": "w1 w2"}], temperature=1e-300, n=1, user="u") == (text, "length")
    assert how(server, "w1", logit_bias={"1": 100}) == ("", "stop")
    assert how(server, "w1", logit_bias={"9": 100}, max_completion_tokens=2) == ("w3 w3", "length")
    as_developer, as_system = ([{"role": role, "content": "w1"}] for role in ("developer", "system"))
    assert how(server, "", messages=as_developer) == how(server, "", messages=as_system)
    first, again, other = (how(server, "w1", temperature=2, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_a_client_that_hangs_up_frees_its_slot(server):
    expected = whole(server, "w3")
    with ask(server, "w1", stream=True, **ENDLESS) as stream:
        next(stream), next(stream)
        with pytest.raises(openai.APITimeoutError):  # this one hangs up while it waits
            ask(server, "w1", timeout=0.2, **ENDLESS)
    assert whole(server, "w3") == expected
    with pytest.raises(openai.APITimeoutError):
        ask(server, "w1", timeout=0.2, **ENDLESS)
    assert whole(server, "w3") == expected


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model": "absent"}, "pinned"),
        ({"messages": None}, "messages: Field required"),
        ({"messages": []}, "messages"),
        ({"messages": ["w1"]}, "messages.0"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages.0.content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "content.0.type"),
        ({"messages": [{"role": "user", "content": "\ud83d"}]}, "UTF-8"),
        ({"max_tokens": POSITIONS}, f"takes 3 of the model's {POSITIONS} positions"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 2}, "top_p"),
        ({"stop": [""]}, "stop"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "takes no tools"),
        ({"n": 2}, "n: "),
        ({"logit_bias": {"96": 1}}, "end at 95"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"generation_config": "{}"}, "generation_config: is not supported"),
        ({"chat_template_kwargs": {"chat_template": "w1"}}, "chat_template is not a variable"),
        ({"chat_template_kwargs": {"messages": []}}, "template"),
    ],
)
def test_a_bad_request_gets_a_400_with_the_cause(server, change, named, stream):
    body = json.dumps({"messages": [{"role": "user", "content": "w1"}], "stream": stream} | change)
    reply = server.http.post(
        f"{server.url}/chat/completions", content=body, headers={"content-type": "application/json"}
    )
    assert (reply.status_code, named in reply.json()["error"]["message"]) == (400, True)


def test_so_does_one_that_is_too_long_or_no_json(server):
    with pytest.raises(openai.BadRequestError, match="too long"):
        ask(server, "w1 " * POSITIONS)
    with pytest.raises(openai.BadRequestError, match="too long"):
        server.client.completions.create(model=server.name, prompt="w1 " * POSITIONS)
    reply = server.http.post(f"{server.url}/completions", content="{", headers={"content-type": "application/json"})
    assert (reply.status_code, "JSON" in reply.text) == (400, True)


def test_it_serves_its_model_alone(server, tiny):
    assert [model.id for model in server.client.models.list()] == [server.name]
    with pytest.raises(openai.BadRequestError, match="pinned"):
        server.client.completions.create(model=str(tiny.quantized), prompt="w1")
    root = server.url.removesuffix("/v1")
    for route in "load_model", "reset", "v1/audio/transcriptions":
        assert server.http.post(f"{root}/{route}", json={"model": str(tiny.quantized)}).status_code == 404
    assert server.http.get(f"{root}/health").status_code == 200


def test_a_port_in_use_is_found_before_the_weights_are_read(capsys, short):
    (short / "model.safetensors").unlink()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, err = run(capsys, "serve", str(short), "--port", str(taken.getsockname()[1]))
    assert (status, err.count("\n"), "cannot listen on 127.0.0.1" in err) == (1, 1, True)


def test_without_the_extra(capsys, short, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastapi", None)
    assert run(capsys, "serve", str(short))[2] == "error: serve needs fastapi: in a clone, pip install '.[serve]'\n"


def test_the_recipe(server, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    exec(
        recipe("python", "OpenAI").replace("http://127.0.0.1:8000/v1", server.url).replace("granite-nvfp4", server.name)
    )
    assert capsys.readouterr().out == whole(server, "What is the capital of France?", max_tokens=32)[0] != ""
