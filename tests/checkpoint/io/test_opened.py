"""A file that changes while a checkpoint is being read is an error that names it."""

import io
import os
import random

import pytest
import torch
from safetensors.torch import save, save_file

import nibblemoe as nm
from nibblemoe.checkpoint.io import open_source, open_tensors
from nibblemoe.checkpoint.io.opened import OpenedFile

OLD, NEW = ({"x": torch.full((4, 4), value)} for value in (1.0, 2.0))


def in_place_under_its_old_date(path):
    before = path.stat()
    with path.open("r+b") as file:
        file.write(save(NEW))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "longer header": lambda path: save_file(OLD, path, {"note": "saved again"}),
    "same size": lambda path: save_file(NEW, path),
    "shorter": lambda path: save_file({"x": torch.ones(1)}, path),
    "in place": in_place_under_its_old_date,
    "removed": os.remove,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=list(CHANGES))
def test_a_change_before_a_read_or_after_the_last(change, tmp_path):
    save_file(OLD, path := tmp_path / "model.safetensors")
    source = open_source(tmp_path)
    entry = open_tensors(source).entry("x")
    assert torch.equal(entry.read(), OLD["x"])
    source.check_unchanged()
    change(path)
    for action in entry.read, lambda: entry.read(slice(None), slice(2)), source.check_unchanged:
        with pytest.raises(nm.CheckpointError, match=r"model\.safetensors: .*while it was being read"):
            action()


def test_a_change_during_a_read(tmp_path):
    save_file(OLD, path := tmp_path / "model.safetensors")
    with pytest.raises(nm.CheckpointError, match="was changed"), open_source(tmp_path).open(path.name).reading():
        in_place_under_its_old_date(path)


@pytest.mark.parametrize("most", [0, 5, 1 << 20])
def test_buffers_are_filled_though_a_system_call_stops_short(most, tmp_path, monkeypatch):
    (path := tmp_path / "bytes").write_bytes(data := random.Random(0).randbytes(5000))

    def short(descriptor, buffers, position):
        source = io.BytesIO(os.pread(descriptor, most, position))
        return sum(source.readinto(buffer) for buffer in buffers)

    monkeypatch.setattr(os, "preadv", short)
    buffers = {at: memoryview(bytearray(3)) for at in (4500, *range(0, 4000, 3))}  # more than one call takes
    OpenedFile(path, "bytes").read_into(buffers.items(), "x")
    assert all(buffer == data[at : at + 3] for at, buffer in buffers.items())
    with pytest.raises(nm.CheckpointError, match="x: the file ends inside this tensor"):
        OpenedFile(path, "bytes").read(4999, 2, "x")
