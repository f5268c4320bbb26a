import io
import sys
from types import SimpleNamespace

import pytest
import torch

from nibblemoe.cli import options
from tests.cli.test_main import run

CARDS = {"T4": ((7, 5), None, "Tesla T4 is sm_75"), "MI300": ((9, 4), "6.4", "ROCm")}


def pretend(monkeypatch, capability, hip=None):
    card = SimpleNamespace(name="Tesla T4", major=capability[0], minor=capability[1], multi_processor_count=40)
    cuda = SimpleNamespace(is_available=lambda: True, device_count=lambda: 1)
    # The commands' own view of torch, since other libraries would go on to use the card.
    monkeypatch.setattr(options, "torch", SimpleNamespace(**vars(torch) | {"cuda": cuda}))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.version, "hip", hip)


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("command", ["bench", "quantize", "generate", "chat", "eval"])
def test_an_unfit_gpu_is_passed_over_with_the_reason_or_if_named_refused(
    command, card, capsys, tiny, tmp_path, monkeypatch
):
    (tmp_path / "text").write_text("w1 w2 w3")
    arguments = {
        "bench": ["--shape", "64,32,4,2", "--tokens", 1],
        "quantize": [tiny.original, tmp_path / "out"],
        "generate": [tiny.quantized, "w1", "--max-new-tokens", 1],
        "chat": [tiny.quantized],
        "eval": [tiny.quantized, "--text", tmp_path / "text"],
    }[command]
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    *kind, reason = CARDS[card]
    pretend(monkeypatch, *kind)
    status, _, err = run(capsys, command, *map(str, arguments), "--device", "cuda")
    assert (status, err.count("\n"), reason in err, "--device cpu" in err) == (2, 1, True, True)
    status, _, err = run(capsys, command, *map(str, arguments))
    assert (status, err.count("note: using the CPU"), reason in err) == (0, 1, True)


def test_a_fit_gpu_is_chosen_if_there_is_triton(capsys, monkeypatch):
    pretend(monkeypatch, (8, 0))
    monkeypatch.setattr(options, "find_spec", lambda name: True)
    assert (options.chosen_device(None).type, capsys.readouterr().err) == ("cuda", "")
    monkeypatch.setattr(options, "find_spec", lambda name: None)
    assert (options.chosen_device(None).type, "Triton" in capsys.readouterr().err) == ("cpu", True)
