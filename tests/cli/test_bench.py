import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from nibblemoe import Fp4Experts
from nibblemoe.cli import bench, main
from nibblemoe.measure import timing

MODELS = Path(__file__).parents[1] / "fixtures" / "models"
SMALL = ("--shape", "128,64,8,2", "--tokens", "1,5")
CEILINGS = timing.Ceilings(gigabytes_per_second=10.0, teraflops=0.1)


@pytest.fixture
def run(capsys, monkeypatch):
    """The command, with ceilings that are given and a CPU timer that does not linger."""
    cpu_microseconds = timing.cpu_microseconds
    monkeypatch.setattr(timing, "measure_ceilings", lambda device: CEILINGS)
    monkeypatch.setattr(timing, "cpu_microseconds", lambda calls: cpu_microseconds(calls, seconds=0))

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["bench", *map(str, arguments)])
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def report(run):
    def report(*arguments):
        status, out, err = run(*arguments, "--json")
        assert (status, err) == (0, "")
        return json.loads(out)

    return report


def test_without_arguments_a_built_in_layer_runs_on_the_best_device(run):
    kind = "cuda" if torch.cuda.is_available() else "cpu"
    status, out, err = run()
    assert (status, err) == (0, "")
    assert bench.DEFAULT_SHAPES[kind] in out
    heading, *rows = out.split("\n\n")[1].splitlines()
    assert heading.split() == ["tokens", "time", "GB/s", "TFLOPS", "floor", "of", "floor", "error"]
    assert [int(row.split()[0]) for row in rows] == bench.DEFAULT_TOKENS[kind]


def test_rates_follow_from_the_time_and_the_routed_experts(report, device):
    found = report(*SMALL, "--device", device)
    assert found["ok"]
    assert [row["tokens"] for row in found["rows"]] == [1, 5]
    row, weights = found["rows"][0], 2 * 3 * 128 * 64  # of one token's two experts
    assert row["gigabytes_per_second"] * row["microseconds"] * 1e3 == pytest.approx(weights * 4.5 / 8)
    assert row["teraflops"] * row["microseconds"] * 1e6 == pytest.approx(2 * weights)
    assert row["floor_microseconds"] == pytest.approx(weights * 4.5 / 8 / 1e4)
    assert row["share_of_floor"] == pytest.approx(row["floor_microseconds"] / row["microseconds"])
    assert 1e-4 < row["error"] < 1e-2


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--format MXFP4 --activation swiglu_oai --biases", {"format": "mxfp4", "biases": True}),
        ("--activation relu2 --no-gate --top-k 3", {"activation": "relu2", "gated": False, "top_k": 3}),
        ("--dtype float16 --routing skewed", {"dtype": "fp16", "routing": "skewed"}),
        ("--routing remote --batch-invariant", {"routing": "remote", "batch_invariant": True}),
    ],
)
def test_options_reach_the_layer(report, device, arguments, expected):
    found = report(*SMALL, "--device", device, *arguments.split())
    assert expected.items() <= (found | found["shape"]).items()


def test_float32_is_held_to_float32_accuracy(report):
    found = report(*SMALL, "--device", "cpu", "--dtype", "fp32")
    assert max(row["error"] for row in found["rows"]) <= found["tolerance"] == 1e-5


def test_token_counts_can_be_repeated(report):
    assert [row["tokens"] for row in report(*SMALL, "--tokens", "2", "--device", "cpu")["rows"]] == [1, 5, 2]


@pytest.mark.parametrize("factor", [1.05, float("nan")])
@pytest.mark.parametrize("as_json", [False, True])
def test_one_wrong_token_fails_the_run(run, monkeypatch, factor, as_json):
    forward = Fp4Experts.forward

    def spoiled(self, *call):
        out = forward(self, *call)
        out[4:] *= factor
        return out

    monkeypatch.setattr(Fp4Experts, "forward", spoiled)
    status, out, err = run(*SMALL, "--device", "cpu", *["--json"] * as_json)
    assert status == 1
    assert "disagrees with the reference" in err
    assert "at 5 tokens" in err
    assert "at 1 tokens" not in err
    assert not json.loads(out)["ok"] if as_json else "agrees" not in out


@pytest.mark.parametrize("model", sorted(path.name for path in MODELS.iterdir()))
def test_a_checkpoint_runs_with_its_own_top_k(report, model):
    config = json.loads((MODELS / model / "config.json").read_text())
    found = report(MODELS / model, "--tokens", "3", "--device", "cpu")
    assert found["shape"]["top_k"] == config.get("text_config", config)["num_experts_per_tok"]
    assert found["shape"]["gated"] == ("nemotron" not in model)
    assert found["shape"]["biases"] == ("gptoss" in model)
    assert "quantised on load" not in found["layer"]


@pytest.fixture
def unquantised(tmp_path):
    sizes = {"w1": (32, 64), "w3": (32, 64), "w2": (64, 32)}
    generator = torch.Generator().manual_seed(0)
    tensors = {
        f"model.layers.{layer}.block_sparse_moe.experts.{expert}.{name}.weight": (
            torch.randn(size, generator=generator).bfloat16() / 8
        )
        for layer in (1, 2)
        for expert in range(4)
        for name, size in sizes.items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    config = {"model_type": "mixtral", "hidden_act": "silu", "num_local_experts": 4, "num_experts_per_tok": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "layer", "format"), [((), 1, "nvfp4"), (("--layer", 2, "--format", "mxfp4"), 2, "mxfp4")]
)
def test_a_16_bit_checkpoint_is_quantised_on_load(report, unquantised, device, arguments, layer, format):
    found = report(unquantised, "--tokens", "3", "--device", device, *arguments)
    assert found["layer"].endswith(f"layer {layer}, quantised on load")
    assert found["shape"]["format"] == format


def test_a_config_without_top_k_needs_the_option(run, report, unquantised):
    (unquantised / "config.json").write_text('{"model_type": "mixtral"}')
    status, _, err = run(unquantised, "--device", "cpu")
    assert status == 1
    assert "--top-k" in err
    assert report(unquantised, "--device", "cpu", "--tokens", "1", "--top-k", "3")["shape"]["top_k"] == 3


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("--shape qwen9", "qwen3-30b"),
        ("--shape 128,64,8", "HIDDEN,INNER,EXPERTS,TOP_K"),
        ("--shape 100,64,8,2", "multiple of 16"),
        ("--shape 128,48,8,2 --format mxfp4", "multiple of 32"),
        ("--shape 128,64,2,4", "top_k"),
        ("--shape 128,64,128,65", "top_k"),
        ("--shape 1048576,1048576,512,2", "GB"),
        ("--shape 65536,16,2,1 --tokens 2000000000", "GB"),
        ("--shape 128,64,4,2 --routing skewed", "skewed"),
        ("--shape 128,64,4,2 --activation swiglu_oai --no-gate", "gate"),
        ("--tokens 0", "--tokens"),
        ("--tokens 1,,2", "--tokens"),
        ("--tokens 1.5", "--tokens"),
        ("--format int4", "nvfp4, mxfp4"),
        ("--dtype int8", "bf16"),
        ("--precision w2a2", "w4a16"),
        ("--device tpu", "cuda:N"),
        ("--device cuda:99", "cuda:99"),
        ("--layer 3", "CHECKPOINT"),
        ("--plot times.txt", ".png"),
        ("--plot {empty}/absent/times.png", "not a folder"),
        ("{empty}/absent", "no such folder"),
        ("{empty}", "{empty}"),
        ("{model} --layer 99", "layer 99"),
        ("{model} --shape qwen3-30b", "--shape"),
        ("{model} --format mxfp4", "already"),
    ],
)
def test_a_mistake_is_one_line(run, tmp_path, arguments, named):
    places = {"empty": tmp_path, "model": MODELS / "modelopt_nvfp4_mixtral"}
    status, out, err = run(*(word.format(**places) for word in arguments.split()))
    assert status != 0
    assert out == ""
    assert err.count("\n") == 1
    assert named.format(**places) in err


def test_a_truncated_checkpoint_is_named(run, tmp_path):
    folder = shutil.copytree(MODELS / "modelopt_nvfp4_mixtral", tmp_path / "model", copy_function=shutil.copyfile)
    file = next(folder.glob("model*.safetensors"))
    file.write_bytes(file.read_bytes()[:-1000])
    status, _, err = run(folder)
    assert status == 1
    assert file.name in err


def test_plot(report, tmp_path):
    pytest.importorskip("matplotlib")
    report(*SMALL, "--device", "cpu", "--plot", tmp_path / "times.png")
    assert (tmp_path / "times.png").read_bytes().startswith(b"\x89PNG")


def test_a_plot_without_matplotlib_names_the_remedy_before_measuring(run, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    status, out, err = run(*SMALL, "--plot", tmp_path / "times.png")
    assert (status, out) == (1, "")
    assert "pip install matplotlib" in err
