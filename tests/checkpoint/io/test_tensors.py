"""An entry gives any slice of its tensor, and the readers need nothing else of a file."""

import random
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file

import nibblemoe as nm
from nibblemoe.checkpoint import load
from nibblemoe.checkpoint.io import Entry, Folder, TensorTable, open_tensors
from nibblemoe.checkpoint.io.tensors import DTYPES
from tests.checkpoint.builders import MODELS, write


@pytest.mark.parametrize("dtype", ["U8", "F8_E4M3", "BF16", "I64"])
def test_any_slice_is_that_of_the_tensor(dtype, tmp_path):
    pick, shape = random.Random(dtype), (3, 5, 6, 4)
    whole = torch.arange(360).view(shape).remainder(251).to(DTYPES[dtype])
    entry = open_tensors(Folder(write(tmp_path, {"first": torch.ones(3), "x": whole}, {}))).entry("x")
    for _ in range(100):
        starts = [(pick.randrange(size), size) for size in shape[: pick.randint(0, 4)]]
        index = tuple(
            pick.choice([at, slice(None), slice(at, pick.randint(at + 1, size), pick.randint(1, 2))])
            for at, size in starts
        )
        got = entry.read(*index)
        assert (got.dtype, got.untyped_storage().nbytes()) == (whole.dtype, got.nbytes)
        assert torch.equal(got.float(), whole[index].float())


def test_every_dtype_is_read_as_safetensors_reads_it(tmp_path):
    data = torch.arange(48, dtype=torch.uint8).view(2, 24) % 2
    write(tmp_path, {name: data.clone().view(dtype) for name, dtype in DTYPES.items()}, {})
    table = open_tensors(Folder(tmp_path))
    for name, expected in load_file(tmp_path / "model.safetensors").items():
        entry = table.entry(name)
        assert (entry.stored_dtype, entry.stored_shape, entry.read().dtype) == (name, expected.shape, expected.dtype)
        assert torch.equal(entry.read().view(torch.uint8), data)


def test_f4_is_read_as_bytes_and_remembers_its_header(tmp_path):
    data = torch.arange(6, dtype=torch.uint8).view(2, 3)
    entry = open_tensors(Folder(write(tmp_path, {"x": data.view(torch.float4_e2m1fn_x2)}, {}))).entry("x")
    assert (entry.dtype, entry.shape, entry.stored_dtype, entry.stored_shape) == ("U8", (2, 3), "F4", (2, 6))
    assert torch.equal(entry.read(), data)


@dataclass(frozen=True)
class HeldEntry(Entry):
    tensor: torch.Tensor

    def read(self, *index):
        return self.tensor[index].clone()


class HeldTable(TensorTable):
    """Tensors in memory, with no file and no offsets."""

    def __init__(self, source):
        files, names = source.root.glob("model*.safetensors"), {dtype: name for name, dtype in DTYPES.items()}
        self.entries = {
            name: HeldEntry(name, "memory", names[tensor.dtype], tuple(tensor.shape), tensor.nbytes, 0, True, tensor)
            for file in files
            for name, tensor in load_file(file).items()
        }
        self.source, self.file_of, self.listing = source, dict.fromkeys(self.entries, "memory"), "memory"

    def header(self, file, wanted=None):
        return self.entries


@pytest.mark.parametrize("shard", [None, ("tensor", 1, 2)])
@pytest.mark.parametrize("model", ["ct_nvfp4_qwen3_moe", "gptoss_mxfp4", "modelopt_nvfp4_llama4"])
def test_a_layer_loads_from_any_table(model, shard, monkeypatch):
    expected = nm.load_experts(MODELS / model, 0, shard=shard).state_dict()
    monkeypatch.setattr(load, "open_tensors", HeldTable)
    torch.testing.assert_close(nm.load_experts(MODELS / model, 0, shard=shard).state_dict(), expected, rtol=0, atol=0)
