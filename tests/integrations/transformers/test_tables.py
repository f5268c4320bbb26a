"""Embeddings and n-gram tables in FP8."""

import json
import pickle
import re

import pytest
import torch

import nibblemoe as nm
from nibblemoe.checkpoint.export import quantize_checkpoint
from tests.checkpoint.builders import write
from tests.integrations.transformers.builders import (
    MIXED,
    assert_close,
    changed,
    families,
    logits,
    small_model,
    tensors_of,
)

E4M3 = torch.float8_e4m3fn
EMBEDDING = "model.embed_tokens"
needs_qwen4 = pytest.mark.skipif("qwen4_exp" not in families(), reason="needs a later transformers")


def bytes_of(module):
    return sum(tensor.nbytes for tensor in module.state_dict().values())


@pytest.mark.parametrize("block", [(1000, 1000), (1, 1000), (40, 48)], ids=["tensor", "row", "block"])
def test_an_embedding_runs_as_stored(block, tmp_path):
    with changed(MIXED, tmp_path / "plain") as (tensors, _):
        codes = (tensors[f"{EMBEDDING}.weight"].float() * 16).to(E4M3)
        rows, columns = (torch.arange(size) // side for size, side in zip(codes.shape, block, strict=True))
        scales = 2.0 ** -(3 + (torch.arange(rows[-1] + 1)[:, None] + 2 * torch.arange(columns[-1] + 1)) % 3)
        tensors[f"{EMBEDDING}.weight"] = codes.float() * scales[rows][:, columns]
    with changed(MIXED, tmp_path / "fp8") as (tensors, config):
        tensors |= {f"{EMBEDDING}.weight": codes, f"{EMBEDDING}.weight_scale": scales}
        config["quantization_config"]["weight_block_size"] = [40, 48]
    model, plain = (nm.load_model(tmp_path / name, dtype=torch.float32) for name in ("fp8", "plain"))
    assert bytes_of(model.get_submodule(EMBEDDING)) == codes.nbytes + scales.nbytes
    assert torch.equal(logits(model), logits(plain))
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), logits(plain))
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(nm.load_model(tmp_path / "saved", dtype=torch.float32)), logits(plain))
    assert model.bfloat16().get_input_embeddings()(torch.tensor([[1]])).dtype == torch.bfloat16


def test_an_embedding_that_is_also_the_head_is_dequantised(tmp_path, caplog):
    with changed(MIXED, tmp_path) as (tensors, config):
        codes = (tensors.pop("lm_head.weight").float() * 16).to(E4M3)
        tensors |= {f"{EMBEDDING}.weight": codes, f"{EMBEDDING}.weight_scale": torch.tensor(1 / 16)}
        config["tie_word_embeddings"] = True
    assert torch.equal(nm.load_model(tmp_path, dtype=torch.float32).lm_head.weight, codes.float() / 16)
    assert "dequantised 1 weights" in caplog.text


@pytest.fixture(scope="module")
def in_pieces(tmp_path_factory):
    """A model, its table's name in the files, its tensors with that table in four FP8 pieces, and its config."""
    changes = {"ple_layer_ids": [2], "heads_per_ngram": 2, "split_ngram_parts": 4}
    model, folder = small_model("qwen4_exp", **changes), tmp_path_factory.mktemp("qwen4")
    (table,) = (weight for name, weight in model.named_parameters() if "ngram_embedding" in name)
    codes = (table * 64).to(E4M3)
    table.copy_(codes.float() / 64)
    model.save_pretrained(folder)
    tensors = tensors_of(folder)
    stem = next(name for name in tensors if "ngram_embedding" in name).partition(".shard_")[0]
    tensors |= {f"{stem}.shard_{number}.weight": piece for number, piece in enumerate(codes.chunk(4))}
    tensors[f"{stem}.weight_scale"] = torch.tensor([1 / 64]).bfloat16()
    return model, stem, tensors, json.loads((folder / "config.json").read_text())


@needs_qwen4
def test_a_table_in_pieces_runs_as_stored_and_passes_through_quantize(in_pieces, tmp_path):
    model, stem, tensors, config = in_pieces
    quantize_checkpoint(write(tmp_path / "source", tensors, config, shards=3), tmp_path / "fp4", "mxfp4")
    loaded = nm.load_model(tmp_path / "fp4", dtype=torch.float32)
    assert_close(logits(loaded), logits(model))
    (table,) = (module for path, module in loaded.named_modules() if path.endswith("ngram_embedding"))
    assert bytes_of(table) == 4 * tensors[f"{stem}.shard_0.weight"].nbytes + 4
    loaded.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(nm.load_model(tmp_path / "saved", dtype=torch.float32)), logits(loaded))


@needs_qwen4
@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("shard_1.weight", None, "shard_1.weight: is missing"),
        ("shard_3.weight", None, "weight: shape must be"),
        ("weight_scale", None, "shard_0.weight_scale: is missing"),
        ("shard_2.weight", lambda piece: piece.bfloat16(), "shard_2.weight: must be an F8_E4M3 matrix"),
        ("shard_2.weight", lambda piece: (piece.float() * torch.nan).to(E4M3), "weight: holds NaN"),
    ],
)
def test_a_fault_in_a_table_is_named(part, change, cause, in_pieces, tmp_path):
    _, stem, tensors, config = in_pieces
    tensors = dict(tensors)
    tensor = tensors.pop(f"{stem}.{part}")
    tensors |= {f"{stem}.{part}": change(tensor)} if change else {}
    with pytest.raises(nm.CheckpointError, match=re.escape(f"{stem}.{cause}")):
        nm.load_model(write(tmp_path, tensors, config), quantize="mxfp4")


@needs_qwen4
def test_a_table_is_placed_by_a_device_map(in_pieces, tmp_path):
    model, _, tensors, config = in_pieces
    loaded = nm.load_model(write(tmp_path, tensors, config), dtype=torch.float32, quantize="mxfp4", device_map="auto")
    assert_close(logits(loaded), logits(model))
