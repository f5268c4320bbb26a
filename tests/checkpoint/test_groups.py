"""However a layer is cut into groups for reading, it has the same weights and the same errors."""

import threading

import pytest
import torch

import nibblemoe as nm
from nibblemoe.checkpoint import load
from nibblemoe.checkpoint.dense import read_dense
from nibblemoe.checkpoint.io import open_source, open_tensors
from tests.checkpoint.builders import ENCODINGS, config_for, per_expert, quantized, random_stacks, write

STACKS = random_stacks(7)
EXPERT_BYTES = 3 * (64 * 32 * 9 // 16 + 4)
EXPERTS = "model.layers.0.mlp.experts"


@pytest.fixture(params=[1, 3, 7])
def grouped(request, monkeypatch):
    monkeypatch.setattr(load, "batch_size", lambda *_: request.param * EXPERT_BYTES)


def assert_holds(layer, weights):
    expected = nm.Fp4Experts(**weights).state_dict()
    assert layer.state_dict().keys() == expected.keys()
    assert all(torch.equal(got.cpu().float(), expected[key].float()) for key, got in layer.state_dict().items())


@pytest.mark.parametrize("shards", [1, 5])
@pytest.mark.parametrize("encoding", ["modelopt_nvfp4", "deepseek_f4_mxfp4"])
def test_the_weights_are_those_written(encoding, shards, grouped, tmp_path):
    weights = quantized(STACKS, encoding[-5:])
    write(tmp_path, per_expert(weights, ENCODINGS[encoding]), config_for(STACKS), shards)
    assert_holds(nm.load_experts(tmp_path, 0), weights)


def test_one_expert_may_have_other_dtypes(grouped, tmp_path):
    tensors = per_expert(STACKS, lambda weight: {"weight": weight})
    tensors[f"{EXPERTS}.4.up_proj.weight"] = STACKS["up"][4].float()
    write(tmp_path, tensors, config_for(STACKS))
    assert_holds(nm.load_experts(tmp_path, 0, quantize="nvfp4"), quantized(STACKS, "nvfp4"))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("weight_scale", torch.nan, "the scale of row 0, block 0 is NaN"),
        ("weight_scale_2", torch.inf, "the global scale is inf"),
        ("weight_scale_2", 3e38, "the block scales are not finite once multiplied by this scale, 3e"),
    ],
)
def test_the_first_bad_tensor_is_named_and_no_thread_stays(field, value, message, grouped, device, tmp_path):
    tensors = per_expert(quantized(STACKS, "nvfp4"), ENCODINGS["modelopt_nvfp4"])
    for name in f"{EXPERTS}.4.down_proj.{field}", f"{EXPERTS}.5.gate_proj.{field}":
        tensors[name] = torch.full(tensors[name].shape, value).to(tensors[name].dtype)
    write(tmp_path, tensors, config_for(STACKS))
    with pytest.raises(nm.CheckpointError, match=rf"experts\.4\.down_proj\.{field}: {message}.*layer 0, expert 4"):
        nm.load_experts(tmp_path, 0, device)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("nibblemoe-read")]


@pytest.mark.parametrize("size", [7, 64, 1 << 20])
def test_dense_tensors_arrive_whole_in_pieces_of_any_size(size, device, tmp_path):
    tensors = {"w": STACKS["up"][0, :3], "number": torch.tensor(2.0), "none": torch.ones(0, 2), "ids": torch.arange(9)}
    files = open_tensors(open_source(write(tmp_path, tensors | {"bad": torch.tensor([1.0] * 40 + [torch.nan])}, {})))
    read = read_dense([(files.entry(name), torch.device(device)) for name in (*tensors, "bad")], size)
    for expected in tensors.values():
        torch.testing.assert_close(next(read).cpu(), expected, rtol=0, atol=0)
    with pytest.raises(nm.CheckpointError, match="bad: holds NaN or inf"):
        next(read)
