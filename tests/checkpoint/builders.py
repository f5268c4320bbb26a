"""Small checkpoints for the tests: the exporters' own, copies of them to damage, and ones written here."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import nibblemoe as nm
from nibblemoe.checkpoint.io.opened import OpenedFile

MODELS = Path(__file__).parents[1] / "fixtures" / "models"
INDEX = "model.safetensors.index.json"
PROJECTIONS = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
NUMBERED = {"gate": "w1", "up": "w3", "down": "w2"}

# One matrix as each exporter stores it.
ENCODINGS = {
    "modelopt_nvfp4": lambda q: {"weight": q.codes, "weight_scale": q.scales, "weight_scale_2": q.global_scale},
    "ct_nvfp4": lambda q: {
        "weight_packed": q.codes,
        "weight_scale": q.scales,
        "weight_global_scale": 1 / q.global_scale[None],
    },
    "modelopt_mxfp4": lambda q: {"weight": q.codes, "weight_scale": q.scales.view(torch.uint8)},
    "ct_mxfp4": lambda q: {"weight_packed": q.codes, "weight_scale": q.scales.view(torch.uint8)},
    "deepseek_mxfp4": lambda q: {"weight": q.codes.view(torch.int8), "scale": q.scales},
    "deepseek_bytes_mxfp4": lambda q: {"weight": q.codes, "scale": q.scales.view(torch.uint8)},
    "deepseek_f4_mxfp4": lambda q: {"weight": q.codes.view(torch.float4_e2m1fn_x2), "scale": q.scales},
}


def random_stacks(experts=3, hidden=64, inner=32, seed=0):
    """bf16 gate, up and down, with a different size for every matrix."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    sizes = torch.rand(3, experts, 1, 1, generator=generator) + 0.5
    return {
        role: (torch.randn(experts, *shape, generator=generator) * size).bfloat16()
        for (role, shape), size in zip(shapes.items(), sizes, strict=True)
    }


def quantized(stacks, format):
    return {role: nm.quantize(stack, format) for role, stack in stacks.items()}


def per_expert(stacks, encode, prefix="model.layers.0.mlp", names=PROJECTIONS):
    return {
        f"{prefix}.experts.{expert}.{names[role]}.{field}": tensor
        for role, stack in stacks.items()
        for expert in range(stack.shape[0])
        for field, tensor in encode(stack[expert]).items()
    }


def config_for(stacks, model_type="qwen3_moe", inner_key="moe_intermediate_size", **more):
    experts, inner, hidden = stacks["up"].shape
    return {"model_type": model_type, "num_experts": experts, "hidden_size": hidden, inner_key: inner, **more}


def write(folder, tensors, config, shards=1):
    """With several shards the tensors are dealt out in turn, so that each projection is spread over files."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    files = [f"model-{number + 1:05}-of-{shards:05}.safetensors" for number in range(shards)]
    file_of = {
        name: files[number % shards] if shards > 1 else "model.safetensors" for number, name in enumerate(tensors)
    }
    for file in set(file_of.values()):
        own = {name: tensors[name].contiguous().clone() for name in tensors if file_of[name] == file}
        save_file(own, folder / file)
    if shards > 1:
        (folder / INDEX).write_text(json.dumps({"weight_map": file_of}))
    return folder


def copy_model(name, parent):
    return Path(shutil.copytree(MODELS / name, parent / name))


@contextmanager
def editing_json(path):
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))


@contextmanager
def editing_tensors(path):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield tensors
    save_file(tensors, path)


def noting_reads(monkeypatch):
    """A list that gains the file's name and the range of bytes of each tensor, or part of one, that is read."""
    reads, read_into = [], OpenedFile.read_into

    def noted(file, targets, culprit):
        targets = list(targets)
        reads.extend((file.path.name, range(at, at + len(buffer))) for at, buffer in targets)
        read_into(file, targets, culprit)

    monkeypatch.setattr(OpenedFile, "read_into", noted)
    return reads


def row_error(got, expected):
    """The largest relative error of any row."""
    return ((got.float().cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


def assert_reproduces(checkpoint, model, **keywords):
    """`checkpoint` gives the output recorded for the fixture `model`."""
    expected = load_file(MODELS / model / "expected.safetensors")
    layer = nm.load_experts(checkpoint, expected["layer"], **keywords)
    y = layer(expected["moe_x"], expected["moe_topk_ids"], expected["moe_topk_weights"])
    assert row_error(y, expected["moe_out"]) < 1e-5


def assert_computes(layer, weights, **options):
    """`layer` equals the reference on `weights`, with every expert in use."""
    experts, _, hidden = weights["up"].shape
    generator = torch.Generator().manual_seed(1)
    x, topk_weights = torch.randn(experts, hidden, generator=generator), torch.rand(experts, 2, generator=generator)
    ids = (torch.arange(experts)[:, None] + torch.arange(2)) % experts
    stacks = weights.get("gate"), weights["up"], weights["down"]
    assert (
        row_error(layer(x, ids, topk_weights), nm.reference.fp4_experts(x, ids, topk_weights, *stacks, **options))
        < 1e-5
    )
