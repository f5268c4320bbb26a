import io
import signal
import sys

import pytest

from nibblemoe.cli import models
from tests.cli.test_generate import EXACTLY, continuation
from tests.cli.test_main import run


@pytest.fixture
def lengths(monkeypatch):
    """Of each call of the model. A number in `lengths.interrupts` is a call during which Ctrl-C is pressed."""

    class Lengths(list):
        interrupts = ()

    def called(module, inputs, y):
        seen.append(y.shape[1])
        for _ in range(seen.interrupts.count(len(seen))):
            signal.raise_signal(signal.SIGINT)

    def load(*given, load=models.Subject.load):
        model = load(*given)
        model.get_input_embeddings().register_forward_hook(called)
        return model

    seen = Lengths()
    monkeypatch.setattr(models.Subject, "load", load)
    return seen


@pytest.fixture
def chat(capsys, monkeypatch):
    def chat(model, piped, *arguments):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
        status, out, err = run(capsys, "chat", str(model), "--max-new-tokens", "8", *arguments, *EXACTLY)
        return status, out.splitlines(), err

    return chat


def test_each_turn_sees_the_last_and_runs_only_its_new_tokens(chat, tiny, lengths):
    status, out, _ = chat(tiny.quantized, b"w1 w2\n\nw3\n/clear\nw3\n/exit\nw4\n", "--system", "w7")
    first = continuation(tiny, start := "system w7 user w1 w2 assistant")
    second = continuation(tiny, f"{start} {first} user w3 assistant")
    assert (status, out) == (0, [first, second, continuation(tiny, "system w7 user w3 assistant")])
    assert [length for length in lengths if length > 1] == [6, 4, 2]


@pytest.mark.parametrize(("interrupts", "shown", "rerun"), [([3], 3, 4), ([3, 3], 2, 9)])
def test_ctrl_c_stops_the_answer_and_not_the_chat(chat, tiny, lengths, interrupts, shown, rerun):
    lengths.interrupts, handler = interrupts, signal.getsignal(signal.SIGINT)
    status, out, _ = chat(tiny.quantized, b"w1 w2\nw3\n")
    part = " ".join(continuation(tiny, "user w1 w2 assistant").split()[:shown])
    assert (status, out) == (0, [part, continuation(tiny, f"user w1 w2 assistant {part} user w3 assistant")])
    assert (lengths[3], signal.getsignal(signal.SIGINT)) == (rerun, handler)


@pytest.mark.parametrize(("piped", "named"), [(b"w1\nw2\n", "12 positions"), (b"caf\xe9\n", "not UTF-8")])
def test_a_piped_message_that_cannot_be_answered_ends_the_chat(chat, short, piped, named):
    status, _, err = chat(short, piped)
    assert (status, named in err.splitlines()[-1]) == (1, True)


def test_a_model_without_a_template_is_refused(chat, short):
    (short / "chat_template.jinja").unlink()
    assert "has no chat template" in chat(short, b"w1\n")[2]


def test_in_a_terminal_lines_are_edited_and_remembered(capsys, tiny, short, tmp_path, monkeypatch):
    toolkit = pytest.importorskip("prompt_toolkit")
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    # A line given up with Ctrl-C; one that is too long; one typed out of order, with Ctrl-A; Ctrl-D.
    keys = "w5\x03" + "w5 " * 20 + "\rw2\x01w1 \r\x04"
    options = "--max-new-tokens", "8", "--history", str(tmp_path / "history"), *EXACTLY
    with toolkit.input.create_pipe_input() as keyboard:
        keyboard.send_text(keys)
        with toolkit.application.create_app_session(keyboard, toolkit.output.DummyOutput()):
            status, out, err = run(capsys, "chat", str(short), *options)
    assert (status, out) == (0, continuation(tiny, "user w1 w2 assistant") + "\n")
    assert "The message is left out" in err
    assert "+w1 w2" in (tmp_path / "history").read_text()
