"""The bookkeeping of benchmarks/: no wrong, failed or crashed contender counts as a result or ends the run."""

import os
import signal
import zipfile
from dataclasses import replace

import pytest
import torch

from benchmarks import contenders, peers, report, results, run, suites, warm, worker
from benchmarks.peers import fetch
from benchmarks.peers.stacks import stacks
from benchmarks.peers.vllm_ops import global_routing
from nibblemoe import reference
from nibblemoe.measure import timing
from nibblemoe.measure.error import worst_row_error
from nibblemoe.measure.inputs import random_calls, random_weights
from nibblemoe.measure.shapes import Shape

MACHINE = {
    "card": "a card",
    "gigabytes_per_second": 3000,
    "teraflops": 800,
    "sustained_teraflops": 700,
    "versions": {"torch": "2"},
}
GPT_OSS = Shape(576, 576, 16, 4, "mxfp4", "swiglu_oai", biases=True)


class StandIn:
    """The reference in a contender's place. Humming is 5% off, bf16 refuses, and triton_kernels ends its process."""

    def __init__(self, name, shape, weights):
        self.name, self.weights = name, weights

    def bind(self, call, ranks):
        if self.name == "bf16":
            raise ValueError("no kernel for this\nand more text")
        if self.name == "triton_kernels" and len(call.x) == 2:
            os._exit(1)
        factor = 1.05 if self.name == "humming" else 1
        return lambda: reference.fp4_experts(*call, **self.weights.arguments()) * factor


def measure_stand_ins(path):
    """Runs in a process of its own."""
    suites.SHAPES["gpt-oss-120b"] = replace(GPT_OSS, hidden=32, inner=32, experts=4)
    worker.DEVICE, worker.CHECKED_TOKENS, contenders.build = torch.device("cpu"), 1, StandIn
    timing.cold_copies, timing.graph_microseconds = lambda *_: 3, lambda runs: 10.0
    worker.measure_rows(path)


def test_peers_that_are_wrong_refuse_or_crash_are_reported_and_the_run_goes_on(tmp_path):
    path = tmp_path / "results.json"
    results.save({"machine": MACHINE, "rows": suites.plan(["gpt-oss"], None, [1, 2, 3], [])}, path)
    assert run.supervise(measure_stand_ins, path, seconds=600)
    found = results.load(path)
    heading, *lines = results.table(found["rows"], 800)
    assert dict(zip(heading, zip(*lines, strict=True), strict=True)).items() >= {
        ("marlin", ("10.0",) * 3),
        ("humming", ("wrong",) * 3),
        ("triton_kernels", ("10.0", "failed", "failed")),
        ("bf16", ("failed",) * 3),
        ("nibblemoe", ("10.0",) * 3),
        ("speed-up", ("1.00*",) * 3),
    }
    text = report.markdown(found)
    assert "humming on gpt-oss-120b at 1, 2, 3 tokens: wrong output: error 0.05" in text
    assert "bf16 on gpt-oss-120b at 1, 2, 3 tokens: ValueError: no kernel for this\n" in text
    assert "triton_kernels on gpt-oss-120b at 2, 3 tokens: crashed" in text
    assert run.our_faults(found) == []


def hang(path):
    signal.pause()


def test_a_worker_that_hangs_is_ended(tmp_path):
    results.save({"rows": []}, tmp_path / "results.json")
    assert not run.supervise(hang, tmp_path / "results.json", seconds=600, stall=0.5)


def measured(*rows):
    """The standard suite on one shape, from the times of Marlin, Humming and nibblemoe; a negative one was wrong."""
    planned = suites.plan(["standard"], ["qwen3-30b"], [4**i for i in range(len(rows))], ["bf16"])
    for row, times in zip(planned, rows, strict=True):
        row.update(floor_us=1.0, flop=1e9)
        for name, us in zip(row["contenders"], times, strict=True):
            row["results"][name] = {"us": abs(us), "error": 0.001, "repeatable": True}
            if us < 0:
                row["results"][name]["failure"] = "wrong output"
    return {"machine": MACHINE, "rows": planned}


def test_speed_ups_are_over_the_faster_peer_that_was_right():
    found = measured((80, 40, 10), (10, 20, 20), (40, -1, 10), (10, 10, -1))
    assert [results.speed_up(row) for row in found["rows"]] == [4, 0.5, 4, None]
    text = report.markdown(found)
    assert "geometric mean 2.00, worst 0.50, best 4.00; only 3 of 4 rows have a speed-up; 1 lack a rival" in text
    assert "Slower than a rival: qwen3-30b at 4." in text
    assert run.our_faults(found) == ["nibblemoe on qwen3-30b at 64 tokens (standard)"]


def test_our_bits_must_repeat_and_a_peers_need_not():
    found = measured((1, 1, 1))
    found["rows"][0]["results"]["marlin"]["repeatable"] = False
    assert not run.our_faults(found)
    found["rows"][0]["results"]["nibblemoe"]["repeatable"] = False
    assert run.our_faults(found)


def test_the_plot_leaves_out_wrong_results(tmp_path):
    pytest.importorskip("matplotlib")
    found = measured((80, 40, 10), (40, -1, 10))
    assert report.speeds(found)["qwen3-30b"] == {"marlin": {1: 1, 4: 1}, "humming": {1: 2}, "nibblemoe": {1: 8, 4: 4}}
    report.plot(found, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_warm_up_covers_everything_that_is_compiled_for_a_shape():
    rows = suites.plan(suites.SUITES, None, None, ["marlin", "bf16", "flashinfer", "flashinfer-fp8"])
    wanted = {(row["shape"], name, row["tokens"], row["routing"]) for row in rows for name in row["contenders"]}
    warmed = [(task.shape, task.contender, *call) for task in warm.tasks(rows) for call in task.calls]
    assert sorted(warmed) == sorted(cell for cell in wanted if cell[3] != "skewed")


def test_the_expert_map_gives_back_the_local_ids():
    ids = random_calls(GPT_OSS, 100, 1, "remote")[0].ids
    routing = global_routing(ids, GPT_OSS.experts, 8)
    assert routing.ids.min() >= 0
    assert torch.equal(routing.expert_map[routing.ids], ids)


def test_stacks_pad_each_half_and_can_interleave():
    weights = random_weights(replace(GPT_OSS, hidden=64, inner=32))
    fused, down = stacks(replace(GPT_OSS, hidden=64, inner=32), weights, padded=(96, 64))
    assert torch.equal(fused.codes[:, 64:96, :32], weights.up.codes)
    assert not fused.codes[:, 32:64].any()
    assert torch.equal(down.bias[:, :64], weights.down_bias)
    fused, _ = stacks(replace(GPT_OSS, hidden=64, inner=32), weights, interleaved=True)
    assert torch.equal(fused.bias[:, 0::2], weights.gate_bias)


def test_fetch_keeps_only_the_named_parts_and_their_permissions(tmp_path):
    program = zipfile.ZipInfo("outer/inner/program")
    program.external_attr = 0o755 << 16
    with zipfile.ZipFile(tmp_path / "a.whl", "w") as archive:
        archive.writestr(program, "kept")
        archive.writestr("outer/other", "left")
    fetch.unpack(tmp_path / "a.whl", {"outer/inner/": "outer/"}, tmp_path / "peers")
    (file,) = (path for path in (tmp_path / "peers").rglob("*") if path.is_file())
    assert file == tmp_path / "peers/inner/program"
    assert file.stat().st_mode & 0o100
    with pytest.raises(SystemExit, match="holds no moved/"):
        fetch.unpack(tmp_path / "a.whl", {"moved/": ""}, tmp_path / "peers")


@pytest.mark.gpu
@pytest.mark.skipif(not peers.FOLDER.exists(), reason="needs `make peers`")
@pytest.mark.parametrize("routing", ["uniform", "remote"])
@pytest.mark.parametrize("name", contenders.PEERS)
def test_a_peer_computes_the_same_layer(name, routing):
    weights, (call,) = random_weights(GPT_OSS, "cuda"), random_calls(GPT_OSS, 100, 1, routing, device="cuda")
    out = contenders.build(name, GPT_OSS, weights).bind(call, worker.ranks_of(routing))()
    assert worst_row_error(out, reference.fp4_experts(*call, **weights.arguments())) < contenders.PEER_TOLERANCE
