from dataclasses import replace

import pytest
import torch

from nibblemoe.kernels.tuning import fp4 as rules
from nibblemoe.kernels.tuning import tuned
from nibblemoe.kernels.tuning.device import gpu_of
from nibblemoe.measure.layer import LayerBench
from tests.cli.test_main import run
from tests.kernels.tuning.test_fp4 import layer_of

SHAPE = "--shape", "192,320,8,2"


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ([], "give either it or --shape"),
        (["model", *SHAPE], "give either it or --shape"),
        ([*SHAPE, "--device", "cpu"], "only the GPU's kernels"),
        ([*SHAPE, "--device", "cuda:99"], "there is no cuda:99"),
        ([*SHAPE, "--tokens", "0"], "--tokens"),
        ([*SHAPE, "--precision", "w4i8"], "--precision"),
    ],
)
def test_a_mistake_is_one_line(capsys, arguments, named):
    status, out, err = run(capsys, "tune", *arguments)
    assert (status, out, err.count("\n"), named in err) == (2, "", 1, True), err


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv(tuned.FOLDER_VARIABLE, str(tmp_path / "new"))
    return tuned.path_for(torch.cuda.get_device_name())


@pytest.mark.gpu
def test_the_planner_takes_the_winner_and_earlier_results_stay(capsys, file, monkeypatch):
    layer, gpu = layer_of(8, 192, 320), gpu_of(torch.device("cuda"))
    winner = rules.candidates(layer, 300, 2, gpu, False)[1]
    monkeypatch.setattr(LayerBench, "microseconds", lambda *_: 2 - (rules.experts(layer, 300, 2, gpu, False) == winner))
    for tokens in "300", "1000":
        assert run(capsys, "tune", *SHAPE, "--tokens", tokens)[0] == 0
    assert list(file.parent.iterdir()) == [file]
    gpu = replace(gpu, tuned=tuned.read(file))
    assert [rules.experts(layer, tokens, 2, gpu, False) == winner for tokens in (100, 300, 1000)] == [False, True, True]


@pytest.mark.gpu
def test_nothing_is_saved_after_a_wrong_result_or_over_a_damaged_file(capsys, file, monkeypatch):
    monkeypatch.setattr(LayerBench, "error", lambda *_: 0.5)
    status, _, err = run(capsys, "tune", *SHAPE, "--tokens", "300")
    assert (status, "from the reference" in err, file.exists()) == (1, True, False)
    file.parent.mkdir()
    file.write_text("{")
    status, _, err = run(capsys, "tune", *SHAPE, "--tokens", "300")
    assert (status, str(file) in err, file.read_text()) == (1, True, "{")
