"""Which files are read where there is no index, or more than one copy of the model."""

import json
import random

import pytest
import torch
from safetensors.torch import save_file

import nibblemoe as nm
from nibblemoe.checkpoint.io import open_source, open_tensors

EXPERT = "model.layers.{}.mlp.experts.0.up_proj.{}"
NAMES = [
    "model.embed_tokens.weight",
    "lm_head.weight",
    *(EXPERT.format(layer, field) for layer in range(3) for field in ("weight", "weight_scale")),
]
MISTRAL = ["tok_embeddings.weight", "layers.0.experts.0.w1.weight"]
STRAYS = {
    "adapter_model": ["model.layers.0.self_attn.q_proj.weight"],
    "tuned": ["model.layers.0.self_attn.q_proj.lora_A.weight"],
    "optimizer": ["model.norm.weight"],
    "moments": ["model.norm.weight.exp_avg"],
    "consolidated": MISTRAL,
    "expected": ["logits"],
}


def save(folder, files, config="config.json"):
    (folder / config).write_text("{}")
    for stem, names in files.items():
        save_file({name: torch.zeros(1) for name in names}, folder / f"{stem}.safetensors")
    return {name: f"{stem}.safetensors" for stem, names in files.items() for name in names}


def index(folder, stem, file_of):
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"weight_map": file_of}))


def found(folder):
    return open_tensors(open_source(folder)).file_of


@pytest.mark.parametrize("seed", range(8))
def test_shards_under_any_names_and_nothing_else(seed, tmp_path):
    pick, files = random.Random(seed), {}
    for name in NAMES:
        files.setdefault(pick.choice(["model-bf16-1", "layer-0", "weights.7", "z"]), []).append(name)
    expected = save(tmp_path, files)
    save(tmp_path, STRAYS)
    (tmp_path / "model.safetensors").symlink_to("nowhere")
    (tmp_path / "._z.safetensors").write_text("a Mac's attributes")
    assert found(tmp_path) == expected


def test_the_usual_file_may_be_only_a_part(tmp_path):
    expected = save(tmp_path, {"model": NAMES[:4], "experts": NAMES[4:]})
    save(tmp_path, STRAYS | {"model.fp16": NAMES, "calibration": [EXPERT.format(0, "amax")]})
    (tmp_path / "broken.safetensors").write_text("")
    assert found(tmp_path) == expected


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a": NAMES, "b": NAMES[2:]}, "b.safetensors: .* is also in a.safetensors"),
        ({"w-01-of-03": NAMES[:4], "w-03-of-03": NAMES[4:]}, "w-02-of-03.safetensors: this shard is missing"),
        ({"tuned": STRAYS["tuned"]}, "model.safetensors: is missing"),
    ],
)
def test_files_that_make_no_one_model(files, message, tmp_path):
    save(tmp_path, files)
    with pytest.raises(nm.CheckpointError, match=message):
        found(tmp_path)


@pytest.mark.parametrize("indexed", [False, True])
def test_of_two_copies_the_one_that_suits_the_config_is_read(indexed, tmp_path):
    mistral = save(tmp_path, {"consolidated-1-of-2": MISTRAL[:1], "consolidated-2-of-2": MISTRAL[1:]}, "params.json")
    usual = save(tmp_path, {"model-1-of-1": NAMES})
    if indexed:
        index(tmp_path, "consolidated", mistral)
        index(tmp_path, "model", usual)
    assert (open_source(tmp_path).config_file, found(tmp_path)) == ("config.json", usual)
    (tmp_path / "config.json").unlink()
    assert (open_source(tmp_path).config_file, found(tmp_path)) == ("params.json", mistral)


def test_one_file_beside_a_sharded_save(tmp_path, caplog):
    shards = save(tmp_path, {"model-1-of-2": NAMES[:4], "model-2-of-2": NAMES[4:]})
    index(tmp_path, "model", shards)
    assert (found(tmp_path), caplog.messages) == (shards, [])
    single = save(tmp_path, {"model": NAMES})
    assert found(tmp_path) == shards
    (warning,) = caplog.messages
    assert "both model.safetensors and the shards that model.safetensors.index.json lists" in warning
    for file in set(shards.values()):
        (tmp_path / file).unlink()
    assert (found(tmp_path), caplog.messages) == (single, [warning])
