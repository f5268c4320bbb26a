import io
import json
import re
import shutil
import sys

import pytest
import torch

from nibblemoe.integrations import load_model
from tests.checkpoint.builders import MODELS, editing_json
from tests.cli.test_main import run

EXACTLY = "--device", "cpu", "--dtype", "fp32"


def generate(capsys, model, *arguments):
    return run(capsys, "generate", str(model), "--max-new-tokens", "8", *arguments)


def outcome(capsys, model, *arguments):
    status, out, err = generate(capsys, model, *arguments, "--json")
    assert status == 0, err
    return json.loads(out)


def continuation(tiny, text, checkpoint=None, **options):
    """What transformers' own loop makes of it."""
    ids = tiny.tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
    model = load_model(checkpoint or tiny.quantized, dtype=torch.float32, **options)
    return tiny.tokenizer.decode(model.generate(ids, max_new_tokens=8)[0, ids.shape[1] :], skip_special_tokens=True)


def test_text_goes_to_standard_output_and_figures_to_standard_error(capsys, tiny):
    status, out, err = generate(capsys, tiny.quantized, "w1 w2", *EXACTLY)
    assert (status, out) == (0, continuation(tiny, "user w1 w2 assistant") + "\n")
    assert re.search(r"8 tokens after a prompt of 4: .* tokens/s .*\nPeak memory: .*B on the host", err)


@pytest.mark.parametrize(
    ("options", "prompt"), [(["--raw"], "<s> w1 w2"), (["--system", "w7"], "system w7 user w1 w2 assistant")]
)
def test_what_the_model_is_given(capsys, tiny, options, prompt):
    got = outcome(capsys, tiny.quantized, "w1 w2", *options, *EXACTLY)
    assert (got["text"], got["prompt_tokens"]) == (continuation(tiny, prompt), len(prompt.split()))


@pytest.mark.parametrize("dense", ["fp8", "nvfp4"])
def test_dense_layers_are_rounded_if_asked(capsys, tiny, dense):
    got = outcome(capsys, tiny.quantized, "w1 w2", "--raw", "--dense", dense, *EXACTLY)
    assert got["text"] == continuation(tiny, "<s> w1 w2", dense=dense, method="search")
    assert got["text"] != continuation(tiny, "<s> w1 w2")


def test_the_prompt_can_be_piped(capsys, tiny, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("w1 w2 w3\n"))
    assert outcome(capsys, tiny.quantized, "-")["prompt_tokens"] == 5


def test_a_16_bit_model_is_quantised_on_load(capsys, tiny):
    got = outcome(capsys, tiny.original, "w1", "--format", "mxfp4", *EXACTLY)
    assert got["model"].endswith("quantised on load to MXFP4 by search")
    assert got["text"] == continuation(tiny, "user w1 assistant", tiny.original, quantize="mxfp4", method="search")


def test_a_seed_repeats_its_draws(capsys, tiny, device):
    options = "w1", "--device", device, "--temperature", "2", "--seed"
    first, again, other = (outcome(capsys, tiny.quantized, *options, seed)["text"] for seed in "112")
    assert first == again != other


def test_the_tokenizers_end_token_stops_the_text(capsys, tiny, tmp_path):
    first = outcome(capsys, tiny.quantized, "w1", *EXACTLY)["text"].split()[0]
    folder = shutil.copytree(tiny.quantized, tmp_path / "model")
    with editing_json(folder / "tokenizer_config.json") as settings:
        settings["eos_token"] = first
    got = outcome(capsys, folder, "w1", *EXACTLY)
    assert (got["text"], got["new_tokens"], got["tokens_per_second"]) == ("", 0, None)
    assert "0 tokens after a prompt of 3 (" in generate(capsys, folder, "w1", *EXACTLY)[2]


@pytest.mark.gpu
@pytest.mark.parametrize("options", [(), ("--experts-device", "cpu")])
def test_on_a_gpu(capsys, tiny, options):
    got = outcome(capsys, tiny.quantized, "w1 w2", "--device", "cuda", "--dtype", "fp16", *options)
    assert got["text"].split()[:3] == continuation(tiny, "user w1 w2 assistant").split()[:3]
    assert got["peak_gpu_bytes"] > 0
    assert got["expert_cache_hit_rate"] == (1 if options else None)


def test_a_model_that_is_too_large_names_the_flags_that_would_fit(capsys, tiny, monkeypatch):
    def load_model(*arguments, **keywords):
        raise torch.OutOfMemoryError("CUDA out of memory")

    memory = json.loads(run(capsys, "inspect", str(tiny.quantized), "--json")[1])["memory"]
    monkeypatch.setattr("nibblemoe.cli.models.load_model", load_model)
    for share, advice in (
        (1.01, "; --experts-device cpu needs "),
        (0.6, "; --experts-device cpu with --dense fp8 may fit; "),
        (0.3, "; --experts-device cpu with --dense nvfp4 may fit; "),
        (0.1, " are free; --device cpu needs "),
    ):
        monkeypatch.setattr("nibblemoe.cli.fit.free_bytes", lambda _, n=int(share * memory["offloaded_on_gpu"]): n)
        status, out, err = generate(capsys, tiny.quantized, "w1")
        assert (status, out, err.count("\n"), advice in err) == (1, "", 1, True), err


def test_a_model_without_a_tokenizer_can_borrow_one(capsys, tiny):
    status, _, err = generate(capsys, MODELS / "gptoss_mxfp4", "w1")
    assert (status, err) == (1, f"error: {MODELS / 'gptoss_mxfp4'}: has no tokenizer; name one with --tokenizer\n")
    assert outcome(capsys, MODELS / "gptoss_mxfp4", "w1", "--tokenizer", str(tiny.original))["prompt_tokens"] == 3


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ([" "], "PROMPT"),
        ([], "--prompts"),
        (["w1", "--prompts", "-"], "--prompts"),
        (["w1", "--stop", ""], "--stop"),
        (["w1", "--repetition-penalty", "0"], "repetition_penalty"),
        (["w1", "--raw", "--system", "w2"], "--system"),
        (["w1", "--precision", "w2a2"], "--precision"),
        (["w1", "--experts-device", "disk"], "--experts-device"),
        (["w1", "--experts-device", "cpu", "--expert-cache", "8"], "--expert-cache"),
        (["w1", "--device", "cpu", "--expert-cache", "8GiB"], "needs a GPU and --experts-device cpu"),
        (["w1", "--format", "mxfp4"], "--format"),
        (["w1", "--dense", "int4"], "--dense"),
        (["w1", "--temperature", "1", "--top-p", "0"], "top_p"),
    ],
)
def test_a_mistake_is_one_line(capsys, tiny, arguments, named):
    status, out, err = generate(capsys, tiny.quantized, *arguments)
    assert (bool(status), out, err.count("\n")) == (True, "", 1)
    assert named in err


@pytest.mark.parametrize(("file", "named"), [("tokenizer.json", "tokenizer"), ("chat_template.jinja", "--raw")])
def test_a_damaged_tokenizer_is_one_line(capsys, tiny, tmp_path, file, named):
    folder = shutil.copytree(tiny.quantized, tmp_path / "model")
    (folder / file).write_text("{% if")
    status, _, err = generate(capsys, folder, "w1")
    assert (status, err.count("\n")) == (1, 1)
    assert named in err.replace(str(folder), "")


def test_without_transformers(capsys, tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    status, _, err = generate(capsys, tiny.quantized, "w1")
    assert (status, err.count("\n")) == (1, 1)
    assert "pip install --upgrade transformers" in err


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["w1 " * 10], "12 positions"),
        (["w1 " * 10**5, "--raw"], "12 positions"),
        (["w1 w2 w3"], "--max-new-tokens: 8 is more than 7, since the prompt takes 5 of the model's 12 positions"),
        (["caf\udce9"], "PROMPT: is not UTF-8"),
        (["w1", "--system", "caf\udce9"], "--system: is not UTF-8"),
        (["-"], "standard input: is not UTF-8"),
        (["w1", "--temperature", "nan"], "temperature"),
    ],
)
def test_what_cannot_run_is_refused_before_the_weights_are_read(capsys, short, monkeypatch, arguments, named):
    (short / "model.safetensors").unlink()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("café au lait".encode("latin-1"))))
    status, out, err = generate(capsys, short, *arguments)
    assert (bool(status), out, err.count("\n")) == (True, "", 1)
    assert named in err


def test_the_answer_may_fill_the_positions_and_by_default_stops_there(capsys, short):
    assert outcome(capsys, short, "w1 w2", *EXACTLY)["new_tokens"] == 8
    status, _, err = run(capsys, "generate", str(short), "w1 w2", *EXACTLY)
    assert (status, "note: --max-new-tokens is 8, since" in err, "8 tokens after" in err) == (0, True, True)


def test_a_stop_string_ends_the_text_before_it_even_across_tokens(capsys, tiny):
    whole = continuation(tiny, "user w1 w2 assistant")
    stop = " ".join(whole.split()[3:5])[1:]
    options = "w1 w2", "--stop", "never", "--stop", stop, *EXACTLY
    assert generate(capsys, tiny.quantized, *options)[1] == whole[: whole.index(stop)] + "\n"
    assert outcome(capsys, tiny.quantized, *options)["finish_reason"] == "stop"


def test_the_repetition_penalty_is_that_of_transformers(capsys, tiny):
    ids = tiny.tokenizer("w1 w2 w3", return_tensors="pt").input_ids
    tokens = load_model(tiny.quantized, dtype=torch.float32).generate(ids, max_new_tokens=8, repetition_penalty=0.3)
    got = outcome(capsys, tiny.quantized, "w1 w2 w3", "--raw", "--repetition-penalty", "0.3", *EXACTLY)["text"]
    assert got == tiny.tokenizer.decode(tokens[0, 4:], skip_special_tokens=True) != continuation(tiny, "<s> w1 w2 w3")


def answers(capsys, model, file, *arguments):
    status, out, err = generate(capsys, model, "--prompts", str(file), *arguments, *EXACTLY)
    assert status == 0, err
    return [json.loads(line) for line in out.splitlines()]


@pytest.mark.parametrize("size", ["1", "2", "16"])
def test_each_prompt_of_a_file_gets_the_answer_that_it_gets_alone(capsys, tiny, tmp_path, size):
    turns = [{"role": "system", "content": "w9"}, {"role": "user", "content": "w4"}]
    rows = [{"id": "é", "prompt": "w1 w2 w3 w4 w5"}, "w3", {"messages": turns}]
    (tmp_path / "in.jsonl").write_bytes(b"\xef\xbb\xbf" + "\r\n\r\n".join(map(json.dumps, rows)).encode())
    got = answers(capsys, tiny.quantized, tmp_path / "in.jsonl", "--batch-size", size, "--system", "w7")
    prompts = [f"system {text} assistant" for text in ("w7 user w1 w2 w3 w4 w5", "w7 user w3", "w9 user w4")]
    assert [row["text"] for row in got] == [continuation(tiny, prompt) for prompt in prompts]
    assert [row["prompt_tokens"] for row in got] == [9, 5, 5]
    assert (got[0]["id"], got[1]["prompt"], got[2]["messages"]) == ("é", "w3", turns)


def test_like_lines_draw_differently_and_the_batch_does_not_matter(capsys, tiny, tmp_path):
    (tmp_path / "in.jsonl").write_text('"w1"\n' * 3)
    options = tmp_path / "in.jsonl", "--temperature", "2", "--seed", "5", "--stop", "7", "--batch-size"
    alone, together = (answers(capsys, tiny.quantized, *options, size) for size in "13")
    assert (alone, len({row["text"] for row in alone})) == (together, 3)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("What is it?", "line 2: expected one JSON object"),
        ('{"question": "w1"}', 'line 2: expected one JSON object a line, with either "prompt"'),
        ('{"prompt": 7}', 'line 2: "prompt" must'),
        ('{"messages": [{"role": "user"}]}', 'line 2: "messages" must'),
        ('{"messages": [{"role": "User", "content": "w1"}]}', "line 2: the chat template knows no role 'User'"),
        ('"\\ud83d"', "line 2: the prompt: is not UTF-8"),
        (json.dumps("w1 " * 20), "line 2: the prompt is too long"),
        ('"w1 w2 w3"', "line 2 takes 5 of the model's 12"),
        pytest.param("[" * 10**5, "line 2", id="deep"),
    ],
)
def test_a_bad_line_is_named_before_the_weights_are_read(capsys, short, tmp_path, line, named):
    (short / "model.safetensors").unlink()
    (tmp_path / "in.jsonl").write_text(f'"w1"\n{line}\n')
    status, out, err = generate(capsys, short, "--prompts", str(tmp_path / "in.jsonl"))
    assert (bool(status), out, err.count("\n")) == (True, "", 1)
    assert named in err
