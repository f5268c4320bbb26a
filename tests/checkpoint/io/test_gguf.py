"""A GGUF file's experts against the gguf package's own dequantisation, and what becomes of a bad file."""

import os
import random
import shutil

import numpy as np
import pytest
import torch

import nibblemoe as nm
from nibblemoe.checkpoint.io import open_source, open_tensors
from nibblemoe.checkpoint.report import inspect_checkpoint
from nibblemoe.layers.stored_form import from_tensors
from tests.checkpoint.gguf_files import TYPES, dequantized, editing, gguf, path_of, retype

ROLES = "gate", "up", "down"
UP, ONES = "blk.1.ffn_up_exps.weight", (np.ones(4, np.float32), TYPES.F32)


def state(checkpoint):
    return nm.load_experts(checkpoint, 1).state_dict()


def assert_refused(path, *parts):
    with pytest.raises(nm.CheckpointError) as caught:
        nm.load_experts(path, 1)
    assert all(part in str(caught.value) for part in (str(path.parent / "model"), *parts)), caught.value
    assert str(caught.value) in inspect_checkpoint(path).problems


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_moe_nvfp4"])
def test_every_code_and_scale_means_what_it_does_to_ggml(name, tmp_path):
    pick = np.random.default_rng(0)
    with editing(name, tmp_path) as copy:
        data, kind = copy.tensors[UP]
        blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
        blocks[:] = pick.integers(256, size=blocks.shape)
        if kind == TYPES.NVFP4:
            blocks[:, :4] = np.arange(4 * len(blocks)).reshape(-1, 4) % 255
        else:
            blocks[:, 0] = np.arange(len(blocks)) % 200
    expected, stacks = dequantized(copy.path), from_tensors(state(copy.path))
    for role in ROLES:
        stem = f"blk.1.ffn_{role}_exps"
        weights = expected[f"{stem}.weight"] * expected.get(f"{stem}.scale", torch.ones(1))[:, None, None]
        torch.testing.assert_close(stacks[role].weight.dequantize(), weights, rtol=2e-7, atol=1e-37)
        torch.testing.assert_close(stacks[role].bias, expected.get(f"{stem}.bias"), rtol=0, atol=0)


def test_nvfp4_scales_are_each_experts_own_or_else_one(tmp_path):
    own = np.array([1, 2, 3, 4], np.float32)
    with editing("qwen3_moe_nvfp4", tmp_path) as copy:
        del copy.tensors["blk.1.ffn_gate_exps.scale"]
        copy.tensors["blk.1.ffn_up_exps.scale"] = own, TYPES.F32
        copy.tensors |= {f"blk.1.ffn_{role}_exps.input_scale": (own / 8, TYPES.F32) for role in ROLES}
    stacks = from_tensors(state(copy.path))
    assert stacks["gate"].weight.global_scale.flatten().tolist() == [1] * 4
    assert stacks["up"].weight.global_scale.flatten().tolist() == own.tolist()
    assert stacks["down"].input_scale.flatten().tolist() == (own / 8).tolist()


@pytest.mark.parametrize("by", ["expert", "tensor"])
def test_shards_sum_to_the_layer(by):
    path, x = path_of("qwen3_moe_nvfp4"), torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
    routing = torch.tensor([[0, 1], [1, 2], [2, 3], [3, 0]]), torch.full((4, 2), 0.5)
    parts = [nm.load_experts(path, 1, shard=(by, rank, 2))(x, *routing) for rank in range(2)]
    torch.testing.assert_close(sum(parts), nm.load_experts(path, 1)(x, *routing), rtol=1e-4, atol=1e-5)


def test_a_split_file_by_any_of_its_parts(tmp_path):
    with editing("gpt_oss", tmp_path, split_max_tensors=20, small_first_shard=True):
        pass
    parts = sorted(tmp_path.iterdir())
    assert len(parts) > 2
    for part in parts:
        torch.testing.assert_close(state(part), state(path_of("gpt_oss")), rtol=0, atol=0)
    assert_refused(shutil.copy(parts[0], tmp_path / "model.gguf"), f"is part 1 of {len(parts)}")
    shutil.copy(parts[1], parts[2])
    assert_refused(parts[0], f"{parts[2]}: is part 2 of")
    parts[2].unlink()
    assert_refused(parts[0], f"{parts[2]}: this part of the model is missing")


def test_paths(tmp_path):
    blob = shutil.copy(path_of("mixtral"), tmp_path / "sha256-0123")
    torch.testing.assert_close(state(blob), state(path_of("mixtral")), rtol=0, atol=0)
    with pytest.raises(nm.CheckpointError, match=r"model\.gguf: there is no such file"):
        state(tmp_path / "model.gguf")
    with pytest.raises(nm.CheckpointError, match=r"give the file itself: glm4_moe\.gguf"):
        state(path_of("mixtral").parent)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("general.architecture", "mamba", "'mamba' is not one that is read"),
        ("general.type", "adapter", "not a language model"),
        ("qwen3moe.swiglu_clamp_exp", [7.0, 7.0], "is not understood"),
        ("qwen3moe.attn_logit_softcapping", 50.0, "is not understood"),
        ("qwen3moe.expert_weights_scale", 2.5, "only with 1"),
        ("qwen3moe.expert_gating_func", 2, "only with 1"),
        ("qwen3moe.attention.causal", False, "only with True"),
        ("qwen3moe.attention.sliding_window", 4, "only with 0"),
        ("qwen3moe.rope.dimension_count", 4, "only with 8"),
        ("qwen3moe.rope.scaling.type", "longrope", "not one that is read"),
        ("qwen3moe.attention.head_count_kv", [2, 4], "must be a whole number"),
        ("qwen3moe.attention.layer_norm_rms_epsilon", float("nan"), "must be a finite number"),
        ("qwen3moe.attention.head_count", 0, "must be positive"),
        ("qwen3moe.block_count", 10**6, "tensors"),
        ("qwen3moe.expert_used_count", None, "is missing"),
        ("qwen3moe.expert_count", None, "no routed experts"),
        ("prism.hadamard.version", 1, "rotations"),
        ("tokenizer.ggml.eos_token_id", 288, "only 288 tokens"),
    ],
)
def test_metadata_that_cannot_be_obeyed_is_named(key, value, cause, tmp_path):
    with editing("qwen3_moe", tmp_path) as copy:
        copy.metadata[key] = value
        if value is None:
            del copy.metadata[key]
    assert_refused(copy.path, key, cause)


def test_yarn_is_as_the_model_defines_it_unless_the_file_says_otherwise(tmp_path):
    def rope(name, **keys):
        with editing(name, tmp_path) as copy:
            prefix = copy.metadata["general.architecture"] + ".rope.scaling.yarn_"
            copy.metadata.pop(prefix + "truncate", None)
            copy.metadata |= {prefix + key: value for key, value in keys.items()}
        return open_source(copy.path).read_json("config.json")["rope_parameters"]

    usual = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
    assert rope("gpt_oss") == usual | {"truncate": False}
    own = {"truncate": True, "beta_fast": 16.0, "attention_factor": 1.1}
    assert rope("qwen3_moe", beta_fast=16.0, attn_factor=1.1) == usual | own


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("rope_freqs.weight", ONES, "unknown tensor"),
        ("blk.1.ffn_up_exps.pre_scale", ONES, "unknown tensor"),
        ("blk.2.attn_norm.weight", ONES, "one layer too many"),
        ("blk.1.post_attention_norm.weight", ONES, "twice"),
        ("blk.1.ffn_up_exps.scale", (np.ones(3, np.float32), TYPES.F32), "must be 4 floating-point numbers"),
        ("blk.1.ffn_up_exps.scale", (np.full(4, np.inf, np.float32), TYPES.F32), "must be finite"),
        (UP, (np.zeros((3, 64, 36), np.uint8), TYPES.NVFP4), "shape must be (4, 64, 64)"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(name, tensor, cause, tmp_path):
    with editing("qwen3_moe_nvfp4", tmp_path) as copy:
        copy.tensors[name] = tensor
    assert_refused(copy.path, name, cause)


def test_experts_with_no_fp4_layer(tmp_path):
    with editing("qwen3_moe", tmp_path) as copy:
        retype(copy, [name for name in copy.tensors if "down_exps" in name], TYPES.Q8_0)
    assert_refused(copy.path, "they are MXFP4, Q8_0", "MXFP4_MOE")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:2000], "truncated"),
        (lambda data: data[:-100], "truncated at this tensor"),
        (lambda data: b"<!DOCTYPE html>", "not in the GGUF format"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: data[:4] + b"\x09" + data[5:], "version 9"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "damaged"),
        (
            lambda data: data.replace(
                b"token_type\x09\0\0\0\x05\0\0\0\x20\x01\0\0\0", b"token_type\x09\0\0\0\x05\0\0\0\x20\x01\0\0\xff"
            ),
            "damaged",
        ),
    ],
)
def test_a_damaged_file(damage, cause, tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(damage(path_of("qwen3_moe").read_bytes()))
    assert_refused(path, cause)


def test_a_big_endian_file(tmp_path):
    with editing("qwen3_moe", tmp_path, endianess=gguf.GGUFEndian.BIG) as copy:
        pass
    assert_refused(copy.path, "big-endian")


def test_one_changed_header_byte_is_a_checkpoint_error_or_leaves_the_experts_alone(tmp_path):
    data, pick, refused = path_of("gpt_oss").read_bytes(), random.Random(0), 0
    sound, end = state(path_of("gpt_oss")), gguf.GGUFReader(path_of("gpt_oss")).data_offset
    for _ in range(100):
        at = pick.choice([pick.randrange(1200), pick.randrange(end - 2500, end)])  # not in the vocabulary
        (path := tmp_path / "model.gguf").write_bytes(data[:at] + bytes([pick.randrange(256)]) + data[at + 1 :])
        try:
            torch.testing.assert_close(state(path), sound, rtol=0, atol=0)
        except nm.CheckpointError:
            refused += 1
    assert refused > 50


def test_a_file_that_changes_while_it_is_read(tmp_path):
    path = shutil.copy(path_of("qwen3_moe"), tmp_path / "model.gguf")
    source = open_source(path)
    entry = open_tensors(source).entry("model.norm.weight")
    os.truncate(path, 100)
    for action in entry.read, source.check_unchanged:
        with pytest.raises(nm.CheckpointError, match=r"model\.gguf: .*while it was being read"):
            action()
