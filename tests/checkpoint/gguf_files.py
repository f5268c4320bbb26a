"""The files that llama.cpp wrote, and changed copies of them, made with the gguf package."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.checkpoint.builders import MODELS

gguf = pytest.importorskip("gguf")

FILES = MODELS.parent / "gguf"
NAMES = sorted(path.stem for path in FILES.glob("*.gguf"))
TYPES = gguf.GGMLQuantizationType


def path_of(name):
    return FILES / f"{name}.gguf"


def dequantized(path):
    return {
        each.name: torch.tensor(gguf.dequantize(each.data, each.tensor_type)) for each in gguf.GGUFReader(path).tensors
    }


@contextmanager
def editing(name, folder, **options):
    """Gives `metadata`, and `tensors` as (array, type). The copy's first file is then at `path`."""
    reader = gguf.GGUFReader(path_of(name))
    copy = SimpleNamespace(
        metadata={key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")},
        tensors={each.name: (np.array(each.data), each.tensor_type) for each in reader.tensors},
    )
    yield copy
    writer = gguf.GGUFWriter(folder / "model.gguf", copy.metadata.pop("general.architecture"), **options)
    for key, value in copy.metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, (data, kind) in copy.tensors.items():
        writer.add_tensor(key, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    copy.path = min(folder.glob("model*.gguf"))


def retype(copy, names, kind):
    for name in names:
        copy.tensors[name] = gguf.quantize(gguf.dequantize(*copy.tensors[name]), kind), kind
