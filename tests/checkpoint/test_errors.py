"""A damaged checkpoint raises CheckpointError with the file, the tensor and the cause, and `inspect` says the same."""

import json
import os
import pickle
import random
import shutil

import pytest
import torch

import nibblemoe as nm
from nibblemoe.checkpoint.io import Folder, open_tensors
from nibblemoe.checkpoint.report import inspect_checkpoint
from tests.checkpoint.builders import (
    ENCODINGS,
    INDEX,
    MODELS,
    assert_reproduces,
    config_for,
    copy_model,
    editing_json,
    editing_tensors,
    per_expert,
    quantized,
    random_stacks,
    write,
)

SHARDED = "modelopt_nvfp4_qwen3_moe"
MODELOPT = "modelopt_nvfp4_mixtral", "model.layers.0.block_sparse_moe.experts."
CT = "ct_nvfp4_granitemoe", "model.layers.0.block_sparse_moe.experts."
CT_MX = "ct_mxfp4_qwen3_moe", "model.layers.0.mlp.experts."
FUSED = "modelopt_nvfp4_llama4", "model.layers.0.feed_forward.experts."
GPT_OSS = "gptoss_mxfp4", "model.layers.0.mlp.experts."
NO_GATE = "modelopt_nvfp4_nemotron_h", "backbone.layers.1.mixer.experts."


def assert_refused(folder, *parts, layer=0):
    with pytest.raises(nm.CheckpointError) as caught:
        nm.load_experts(folder, layer)
    message = str(caught.value)
    assert [part for part in parts if part not in message] == [], message
    return message


def assert_change_refused(source, name, change, *parts, tmp_path):
    """Replace a fixture's tensor by `change(tensor)`, where None stands for no tensor."""
    model, prefix = source
    folder, name = copy_model(model, tmp_path), prefix + name
    file_of = open_tensors(Folder(folder)).file_of
    file = file_of.get(name) or next(file for other, file in file_of.items() if other.startswith(prefix))
    with editing_tensors(folder / file) as tensors:
        changed = change(tensors.pop(name, None))
        if changed is not None:
            tensors[name] = changed.contiguous()
    message = assert_refused(folder, f"{file}: {name}: ", *parts, layer=int(prefix.split(".")[2]))
    assert inspect_checkpoint(folder).problems == [message]


def with_byte(byte, *place):
    def change(tensor):
        tensor.view(torch.uint8)[place] = byte
        return tensor

    return change


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (MODELOPT, "0.w1.weight"),
        (MODELOPT, "2.w3.weight_scale"),
        (MODELOPT, "2.w2.weight_scale_2"),
        (CT, "7.up_proj.weight_packed"),
        (CT, "0.gate_proj.weight_global_scale"),
        (CT_MX, "3.down_proj.weight_scale"),
        (FUSED, "down_proj"),
        (FUSED, "gate_up_proj_weight_scale_2"),
        (GPT_OSS, "down_proj_scales"),
    ],
)
def test_a_missing_tensor(source, name, tmp_path):
    assert_change_refused(source, name, lambda _: None, "is missing", tmp_path=tmp_path)


@pytest.mark.parametrize(
    ("source", "gone", "named"),
    [
        (MODELOPT, ".0.", "0.w1.weight"),
        (MODELOPT, ".3.", "3.w1.weight"),
        (MODELOPT, "1.w3.", "1.w3.weight"),
        (MODELOPT, ".w1.", "0.w1.weight"),
        (CT, "weight_global_scale", "0.gate_proj.weight_global_scale"),
        (CT, "weight_scale", "0.gate_proj.weight_scale"),
        (FUSED, "gate_up", "gate_up_proj"),
        (FUSED, "down", "down_proj"),
        (GPT_OSS, "bias", "gate_up_proj_bias"),
    ],
)
def test_a_missing_expert_or_kind_of_tensor(source, gone, named, tmp_path):
    (model, prefix), tensors = source, {}
    for path in (MODELS / model).glob("model*.safetensors"):
        with editing_tensors(shutil.copy(path, tmp_path / "part")) as part:
            tensors |= {
                name: part[name] for name in part if name.startswith(prefix) and gone not in name[len(prefix) - 1 :]
            }
    write(tmp_path, tensors, json.loads((MODELS / model / "config.json").read_text()))
    assert_refused(tmp_path, f"model.safetensors: {prefix}{named}: is missing from layer 0")


@pytest.mark.parametrize(
    ("source", "name", "change", "cause"),
    [
        (MODELOPT, "2.w3.weight_scale", with_byte(0x7F, 5, 1), "row 5, block 1 is NaN"),
        (CT, "2.up_proj.weight_scale", with_byte(0xFF, 0, 0), "is NaN"),
        (CT_MX, "2.down_proj.weight_scale", with_byte(0xFF, 127, 1), "is NaN"),
        (FUSED, "down_proj_weight_scale", with_byte(0x7F, 2, 1, 5), "row 5, block 1 is NaN"),
        (GPT_OSS, "gate_up_proj_scales", with_byte(0xFF, 2, 3, 0), "is NaN"),
        (MODELOPT, "2.w1.weight_scale_2", lambda t: t.fill_(torch.nan), "the global scale is nan"),
        (MODELOPT, "2.w1.weight_scale_2", lambda t: t.fill_(torch.inf), "the global scale is inf"),
        (MODELOPT, "2.w1.weight_scale_2", lambda t: t.fill_(1e38), "not finite once multiplied"),
        (CT, "2.up_proj.weight_global_scale", lambda t: t.fill_(0), "not finite once divided"),
        (CT, "2.up_proj.weight_global_scale", lambda t: t.fill_(1e-42), "not finite once divided"),
        (CT, "2.up_proj.weight_global_scale", lambda t: t.fill_(torch.inf), "the global scale is inf"),
        (GPT_OSS, "down_proj_bias", lambda t: t.index_fill(0, torch.tensor([2]), torch.nan), "NaN or inf"),
    ],
)
def test_values_that_are_not_finite(source, name, change, cause, tmp_path):
    assert_change_refused(source, name, change, cause, "layer 0, expert 2", tmp_path=tmp_path)


@pytest.mark.parametrize(
    ("source", "name", "change", "causes"),
    [
        (MODELOPT, "1.w1.weight_scale", lambda t: t[:, :-1], ["must be (128, 4)", "got (128, 3)"]),
        (MODELOPT, "0.w2.weight", lambda t: t[:-1], ["must be (64, 64)", "got (63, 64)"]),
        (MODELOPT, "0.w2.weight", lambda t: t.flatten(), ["must have 2 axes", "got (4096,)"]),
        (MODELOPT, "3.w3.weight", lambda t: t.T, ["must be (128, 32)", "got (32, 128)"]),
        (MODELOPT, "3.w3.weight_scale_2", lambda t: t.repeat(2), ["must be ()", "got (2,)"]),
        (FUSED, "gate_up_proj", lambda t: t.mT, ["must be (4, 32, 256)", "got (4, 256, 32)"]),
        (GPT_OSS, "down_proj_blocks", lambda t: t[:7], ["must be (8, 128, 3, 16)", "got (7, 128, 3, 16)"]),
        (GPT_OSS, "gate_up_proj_bias", lambda t: t[:, :96], ["must be (8, 192)", "got (8, 96)"]),
        (MODELOPT, "0.w1.weight", lambda t: t.bfloat16(), ["must be U8", "ModelOpt NVFP4", "got BF16"]),
        (MODELOPT, "0.w1.weight_scale", lambda t: t.view(torch.uint8), ["must be F8_E4M3", "got U8"]),
        (CT, "0.up_proj.weight_packed", lambda t: t.view(torch.int32), ["must be U8", "got I32"]),
    ],
)
def test_a_wrong_shape_or_dtype(source, name, change, causes, tmp_path):
    assert_change_refused(source, name, change, *causes, tmp_path=tmp_path)


@pytest.mark.parametrize(
    ("source", "name", "cause"),
    [
        (MODELOPT, "1.w1.pre_quant_scale", "unknown expert tensor"),
        (MODELOPT, "1.w1.svdquant_lora_a", "unknown expert tensor"),
        (MODELOPT, "1.w1.bias", "unknown expert tensor"),
        (MODELOPT, "1.w4.weight", "unknown expert tensor"),
        (MODELOPT, "01.w1.input_scale", "unknown expert tensor"),
        (CT, "1.up_proj.weight_scale_2", "unknown expert tensor"),
        (FUSED, "down_proj_pre_quant_scale", "unknown expert tensor"),
        (NO_GATE, "1.gate_proj.weight", "unknown expert tensor"),
        (GPT_OSS, "down_proj_zero_point", f"{INDEX} does not list"),
        (MODELOPT, "4.w1.input_scale", "expert 4 is one too many"),
    ],
)
def test_no_expert_tensor_is_dropped_in_silence(source, name, cause, tmp_path):
    assert_change_refused(source, name, lambda _: torch.ones(64), cause, tmp_path=tmp_path)


def test_names_in_an_unknown_order_are_listed(tmp_path):
    names = [f"model.layers.0.mlp.experts.weight.{role}_proj.0" for role in ("gate", "up", "down")]
    write(tmp_path, dict.fromkeys(names, torch.zeros(32, 16, dtype=torch.uint8)), {"model_type": "qwen3_moe"})
    assert_refused(tmp_path, "no known pattern", *names)


@pytest.mark.parametrize(
    "other",
    [
        "layers.0.mlp.experts.0.up_proj.weight",
        "model.layers.0.mlp.experts.0.w3.weight",
        "model.layers.0.mlp.experts.w2",
    ],
)
def test_experts_under_two_names(other, tmp_path):
    weights = quantized(random_stacks(), "nvfp4")
    tensors = per_expert(weights, ENCODINGS["modelopt_nvfp4"]) | {other: weights["up"].codes[0]}
    assert_refused(write(tmp_path, tensors, config_for(weights)), other, "under two names")


def test_weights_that_cannot_be_quantised(tmp_path):
    stacks = random_stacks(inner=48)
    stacks["up"][1, 0, 0] = torch.inf
    write(tmp_path, per_expert(stacks, lambda w: {"weight": w}), config_for(stacks))
    with pytest.raises(nm.CheckpointError, match=r"model\.safetensors: .*experts\.1\.up_proj\.weight: .*NaN or inf"):
        nm.load_experts(tmp_path, 0, quantize="nvfp4")
    with pytest.raises(nm.CheckpointError, match="I=48 must be multiples of 32"):
        nm.load_experts(tmp_path, 0, quantize="mxfp4")


@pytest.mark.parametrize("layer", [0, 2, -1])
def test_a_dense_or_absent_layer(layer):
    parts = f"model.safetensors: layer {layer} has no routed experts", "layers with experts are 1"
    assert_refused(MODELS / "modelopt_mixed_deepseek_v3", *parts, layer=layer)


@pytest.mark.parametrize("indexed", [True, False])
def test_a_missing_shard(indexed, tmp_path):
    folder = copy_model(SHARDED, tmp_path)
    (folder / "model-00003-of-00003.safetensors").unlink()
    if indexed:
        assert_reproduces(folder, SHARDED)  # layer 0 has nothing in that shard
    else:
        (folder / INDEX).unlink()
    tensor = "model.layers.1.mlp.experts." if indexed else ""
    assert_refused(folder, f"model-00003-of-00003.safetensors: {tensor}", "is missing", layer=1)


def test_a_tensor_in_two_shards_without_an_index(tmp_path):
    folder = copy_model(SHARDED, tmp_path)
    (folder / INDEX).unlink()
    shutil.copy(folder / "model-00001-of-00003.safetensors", folder / "model-00003-of-00003.safetensors")
    assert_refused(folder, "model-00003-of-00003.safetensors", "is also in model-00001-of-00003.safetensors")


@pytest.mark.parametrize(
    ("damage", "causes"),
    [
        (lambda data: data[:-1], ["truncated", "model.layers.1."]),
        (lambda data: data[: len(data) // 2], ["truncated at this tensor"]),
        (lambda data: data[:100], ["truncated", "inside its header"]),
        (lambda data: b"", ["truncated"]),
        (lambda data: data + b"more", ["not valid safetensors"]),
        (lambda data: data[:8] + b"[" + data[9:], ["header is damaged"]),
        (lambda data: data.replace(b'"U8"', b'"U9"'), ["not valid safetensors"]),
        (lambda data: b"<!DOCTYPE html>", ["not in the safetensors format"]),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", ["git lfs pull"]),
    ],
)
def test_a_damaged_file(damage, causes, tmp_path):
    path = copy_model(MODELOPT[0], tmp_path) / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    assert inspect_checkpoint(path.parent).problems == [assert_refused(path.parent, str(path), *causes)]


@pytest.mark.parametrize("index", [(), (slice(None), slice(8))], ids=["whole", "columns"])
def test_a_file_cut_short_after_it_was_opened(index, tmp_path):
    folder = copy_model(MODELOPT[0], tmp_path)
    entry = open_tensors(Folder(folder)).entry(MODELOPT[1] + "0.w1.weight")
    os.truncate(folder / "model.safetensors", entry.position + 1)
    with pytest.raises(nm.CheckpointError, match=r"0\.w1\.weight: the file was truncated"):
        entry.read(*index)


def test_one_changed_header_character_is_a_checkpoint_error_or_harmless(tmp_path):
    weights = quantized(random_stacks(2), "nvfp4")
    path = write(tmp_path, per_expert(weights, ENCODINGS["modelopt_nvfp4"]), config_for(weights)) / "model.safetensors"
    data, pick, refused = path.read_bytes(), random.Random(0), 0
    sound = nm.load_experts(tmp_path, 0).state_dict()
    for _ in range(300):
        at = pick.randrange(8 + int.from_bytes(data[:8], "little"))
        path.write_bytes(data[:at] + pick.choice('0123456789-.,"[]{}eI').encode() + data[at + 1 :])
        try:
            state = nm.load_experts(tmp_path, 0).state_dict()
        except nm.CheckpointError:
            refused += 1
        else:
            torch.testing.assert_close(state, sound, rtol=0, atol=0)
    assert refused > 250


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("../outside.safetensors", "points outside"),
        ("sub/../../outside.safetensors", "points outside"),
        ("..\\outside.safetensors", "points outside"),
        ("{parent}/outside.safetensors", "points outside"),
        ("C:outside.safetensors", "points outside"),
        ("pytorch_model.bin", "not a safetensors file"),
        (7, "must map to a file name"),
    ],
)
def test_an_index_that_points_elsewhere(file, cause, tmp_path):
    folder, name = copy_model(SHARDED, tmp_path), "model.layers.0.mlp.experts.0.up_proj.weight"
    with editing_json(folder / INDEX) as index:
        shutil.copy(folder / index["weight_map"][name], tmp_path / "outside.safetensors")
        index["weight_map"][name] = file.format(parent=tmp_path) if isinstance(file, str) else file
    assert_refused(folder, f"{INDEX}: {name}: ", cause)


def test_an_index_without_a_map(tmp_path):
    folder = copy_model(SHARDED, tmp_path)
    (folder / INDEX).write_text("{}")
    assert_refused(folder, f"{INDEX}: has no weight_map")


def test_pickled_weights_are_never_opened(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mixtral"}')
    torch.save({}, tmp_path / "pytorch_model.bin")
    assert_refused(tmp_path, "model.safetensors: is missing", "never read")


def test_paths_that_are_not_checkpoints(tmp_path):
    assert_refused(tmp_path / "absent", "absent: there is no such folder")
    assert_refused("./absent", "absent: there is no such folder")
    assert_refused(tmp_path, "config.json: is missing")
    assert_refused(MODELS / SHARDED / "config.json", "give the folder")


def test_the_error_is_a_value_error_that_crosses_processes():
    error = pickle.loads(pickle.dumps(nm.CheckpointError("file: tensor: cause")))
    assert isinstance(error, ValueError)
    assert str(error) == "file: tensor: cause"
