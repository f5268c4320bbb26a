"""Whole checkpoints, built and loaded by vLLM's model classes."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import nibblemoe as nm
from nibblemoe.measure.error import worst_row_error
from tests.integrations.vllm.real import engine

FIXTURES = sorted(path.name for path in engine.MODELS.iterdir())
DIALECTS = ["modelopt_nvfp4_mixtral", "modelopt_mixed_deepseek_v3", "ct_nvfp4_qwen3_moe", "gptoss_mxfp4"]
SPLITS = {"tensor": engine.TENSOR_PARALLEL, "expert": engine.EXPERT_PARALLEL}


def stored(name):
    """The first layer's input and routing, and the output that the exporter's own dequantized weights give."""
    expected = load_file(engine.MODELS / name / "expected.safetensors")
    return (expected["moe_x"], expected["moe_topk_ids"], expected["moe_topk_weights"]), expected["moe_out"]


def check(ranks, expected):
    assert worst_row_error(sum(rank["routed"] for rank in ranks), expected) < 1e-5
    for rank in ranks:  # in bfloat16, where the input, each rank's part and their sum are rounded
        assert worst_row_error(rank["whole"], expected + rank["shared"]) < 2e-2


def packed_bytes(name):
    layer = int(load_file(engine.MODELS / name / "expected.safetensors")["layer"])
    return sum(buffer.nbytes for buffer in nm.load_experts(engine.MODELS / name, layer).buffers())


@pytest.mark.parametrize("name", FIXTURES)
def test_one_rank_gives_the_stored_output_from_one_copy_of_the_weights(name, one_rank, tmp_path):
    call, expected = stored(name)
    rank = engine.run_model(engine.checkpoint(name, tmp_path), call)
    check([rank], expected)
    assert rank["bytes"] == pytest.approx(packed_bytes(name), rel=0.01)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", FIXTURES)
def test_two_ranks_give_it_from_half_the_weights_each(name, split, two_ranks, tmp_path):
    call, expected = stored(name)
    ranks = two_ranks(engine.run_model, engine.checkpoint(name, tmp_path), call, **SPLITS[split])
    check(ranks, expected)
    share = 2 / 3 if (name, split) == ("gptoss_mxfp4", "tensor") else 1 / 2  # three blocks are padded to four
    assert [rank["bytes"] for rank in ranks] == pytest.approx([share * packed_bytes(name)] * 2, rel=0.05)


def test_experts_can_be_dealt_out_in_turn(two_ranks, tmp_path):
    name = "modelopt_mixed_deepseek_v3"
    (x, ids, weights), expected = stored(name)
    arguments = engine.EXPERT_PARALLEL | {"expert_placement_strategy": "round_robin"}
    ranks = two_ranks(engine.run_model, engine.checkpoint(name, tmp_path), (x, ids, weights), **arguments)
    check(ranks, expected)
    even = nm.load_experts(engine.MODELS / name, 1)(x, ids.where(ids % 2 == 0, -1), weights)
    assert worst_row_error(ranks[0]["routed"], even) < 1e-5


@pytest.mark.parametrize("expert_parallel", [False, True])
@pytest.mark.parametrize("name", DIALECTS)
def test_data_parallel_ranks_get_their_own_tokens_back(name, expert_parallel, two_ranks, tmp_path):
    call, expected = stored(name)
    arguments = {"data_parallel_size": 2, "enable_expert_parallel": expert_parallel}
    ranks = two_ranks(engine.run_model, engine.checkpoint(name, tmp_path), call, **arguments)
    joined = {key: torch.cat([rank[key] for rank in ranks]) for key in ("whole", "shared")}
    check([joined | {"routed": sum(rank["routed"] for rank in ranks)}], expected)


def test_an_old_modelopt_folder_is_known_by_its_second_config(one_rank, tmp_path):
    folder = engine.checkpoint("modelopt_nvfp4_mixtral", tmp_path)
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    call, expected = stored(folder.name)
    check([engine.run_model(folder, call)], expected)


@pytest.mark.parametrize("name", DIALECTS)
def test_dummy_weights_load_and_run(name, one_rank, tmp_path):
    rank = engine.run_model(engine.checkpoint(name, tmp_path), stored(name)[0], load_format="dummy")
    assert rank["routed"].isfinite().all()
    assert rank["routed"].any()


@pytest.mark.parametrize(
    ("name", "key", "message"),
    [
        ("modelopt_nvfp4_mixtral", "experts.2.w1.weight", "no weight for the gate projection of expert 2:"),
        ("modelopt_nvfp4_mixtral", "experts.3.w3.weight_scale", "no weight_scale for the up projection of expert 3:"),
        ("modelopt_nvfp4_mixtral", "experts.1.w2.weight_scale_2", "no weight_scale_2 for the down .* expert 1:"),
        ("ct_nvfp4_granitemoe", "experts.5.up_proj.weight_global_scale", "no weight_global_scale for the up .* 5:"),
        ("ct_mxfp4_qwen3_moe", "experts.7.down_proj.weight_scale", "no weight_scale for the down .* expert 7:"),
        ("gptoss_mxfp4", "experts.gate_up_proj_blocks", "no weight for the gate projection of expert 0-7:"),
        ("gptoss_mxfp4", "experts.down_proj_bias", "no bias for the down projection of expert 0-7:"),
    ],
)
def test_a_missing_tensor_is_named(name, key, message, one_rank, tmp_path):
    folder = engine.checkpoint(name, tmp_path)
    for path in folder.glob("*.safetensors"):
        save_file({other: tensor.clone() for other, tensor in load_file(path).items() if not other.endswith(key)}, path)
    with engine.worker(folder) as config, pytest.raises(nm.CheckpointError, match=rf"layers\.0\..*{message}"):
        engine.load(config)
