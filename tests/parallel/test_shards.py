"""Shards, cut or loaded with no process group, sum to their layer."""

import itertools
import random

import pytest
import torch
from safetensors.torch import load_file

import nibblemoe as nm
from nibblemoe.layers.share import Cut
from nibblemoe.measure.error import worst_row_error
from nibblemoe.measure.shapes import Shape
from nibblemoe.parallel import shard_experts
from nibblemoe.parallel.dispatch import share_of_tokens
from tests.builders import TOLERANCES, arguments, batch, on, same_bits
from tests.checkpoint import builders as checkpoints
from tests.memory import peak_growth
from tests.parallel.ranks import held_bytes

MODEL_NAMES = sorted(path.name for path in checkpoints.MODELS.iterdir())


def shares(experts, tensor):
    return [[("expert", e, experts), ("tensor", t, tensor)] for e in range(experts) for t in range(tensor)]


def summed(whole, experts, tensor, call):
    return sum(shard_experts(whole, share)(*call).float() for share in shares(experts, tensor))


def assert_same_weights(got, expected):
    got, expected = got.state_dict(), expected.state_dict()
    assert got.keys() == expected.keys()
    assert all(same_bits(got[key], expected[key]) for key in got)


def test_cuts_tile_any_size_as_evenly_as_whole_units_allow():
    for units, size in itertools.product(range(1, 20), range(1, 10)):
        parts = [Cut(rank, size).of(16 * units, 16) for rank in range(size)]
        assert [at for part in parts for at in part] == list(range(16 * units))
        assert {len(part) for part in parts} <= {16 * (units // size), 16 * -(-units // size)}
        assert parts[0]


@pytest.mark.parametrize(
    ("format", "inner", "size", "widths"),
    [("nvfp4", 704, 8, [96] * 4 + [80] * 4), ("mxfp4", 2880, 4, [736, 736, 704, 704]), ("mxfp4", 64, 3, [32, 32, 0])],
)
def test_the_inner_size_is_cut_on_block_edges(format, inner, size, widths, device):
    shape = Shape(64, inner, 3, 2, format, biases=True)
    given = on(device, arguments(shape))
    whole, call = nm.Fp4Experts(**given), batch(shape, 7, device)
    assert [len(shard_experts(whole, ("tensor", rank, size)).inner_range) for rank in range(size)] == widths
    expected = nm.reference.fp4_experts(*call, **given)
    assert worst_row_error(summed(whole, 1, size, call), expected) < TOLERANCES[torch.bfloat16]


@pytest.mark.parametrize("seed", range(12))
def test_any_layer_in_any_number_of_shards(seed):
    pick = random.Random(seed)
    format, activation = pick.choice(["nvfp4", "mxfp4"]), pick.choice(["silu", "gelu", "relu2", "swiglu_oai"])
    experts, gated = pick.randint(1, 9), activation != "relu2"
    sizes = 32 * pick.randint(1, 3), 32 * pick.randint(1, 7), experts, pick.randint(1, experts)
    shape = Shape(*sizes, format, activation, biases=pick.random() < 0.7, gated=gated)
    given = arguments(shape, seed) | {"weight_on_input": pick.random() < 0.5, "limit": 0.7 if gated else None}
    call = batch(shape, 11, dtype=torch.float32, seed=seed)
    out = summed(nm.Fp4Experts(**given), pick.randint(1, 5), pick.randint(1, 5), call)
    assert worst_row_error(out, nm.reference.fp4_experts(*call, **given)) < 1e-5


def rounding_layer(format, precision, scales):
    shape = Shape(64, 256, 6, 2, format, biases=True)
    given, generator = arguments(shape) | {"precision": precision}, torch.Generator().manual_seed(0)
    if scales:
        given |= {
            f"{name}_input_scale": 0.002 + torch.rand(6, generator=generator) / 100 for name in ("gate", "up", "down")
        }
    return given, batch(shape, 16, dtype=torch.float32)


@pytest.mark.parametrize(
    ("format", "precision", "scales", "sizes"),
    [
        ("nvfp4", "w4a4", True, (2, 3)),
        ("mxfp4", "w4a4", False, (2, 3)),
        ("nvfp4", "w4a4", False, (4, 1)),
        ("nvfp4", "w4a8", False, (2, 4)),
    ],
)
def test_shards_round_their_inputs_as_the_layer_does(format, precision, scales, sizes):
    given, call = rounding_layer(format, precision, scales)
    whole = nm.Fp4Experts(**given)
    assert worst_row_error(summed(whole, *sizes, call), whole(*call)) < 1e-5


def test_a_stretch_with_dynamic_scales_of_its_own_is_as_accurate_as_the_layer():
    given, call = rounding_layer("nvfp4", "w4a4", scales=False)
    whole, exact = nm.Fp4Experts(**given), nm.reference.fp4_experts(*call, **given | {"precision": "w4a16"})
    assert 0.9 < (summed(whole, 1, 4, call) - exact).norm() / (whole(*call) - exact).norm() < 1.1


def test_a_shard_keeps_the_options_that_choose_kernels():
    given = arguments(Shape(32, 32, 6, 2)) | {"batch_invariant": True, "portable": True}
    for total in None, 48:
        whole = nm.Fp4Experts(**given, total_experts=total)
        assert shard_experts(whole, ("expert", 1, 3)).local._options() == whole._options() | {
            "total_experts": total or 6
        }


def test_only_the_ranks_that_hold_a_token_s_experts_add_to_it():
    shape = Shape(32, 32, 8, 2)
    given, (x, _, weights) = arguments(shape), batch(shape, 1, dtype=torch.float32)
    for rank, own in enumerate([[-1, -1], [2, -1], [-1, -1], [-1, 7]]):
        out = shard_experts(nm.Fp4Experts(**given), ("expert", rank, 4))(x, torch.tensor([[2, 7]]), weights)
        assert worst_row_error(out, nm.reference.fp4_experts(x, torch.tensor([own]), weights, **given)) < 1e-5


def test_a_shard_moves_between_devices_even_when_empty(device):
    shape = Shape(64, 64, 1, 1)
    whole, call = nm.Fp4Experts(**arguments(shape)), batch(shape, 3, device)
    full, empty = (shard_experts(whole, ("expert", rank, 2)).to(device) for rank in range(2))
    assert (empty.local, held_bytes(empty), empty.device) == (None, 0, full.device)
    assert same_bits(full(*call), whole.to(device)(*call))
    assert same_bits(empty(*call), torch.zeros_like(call[0]))


@pytest.mark.parametrize("rank", [0, 1], ids=["with weights", "empty"])
def test_a_shard_refuses_the_calls_that_a_layer_does(rank):
    shape = Shape(32, 32, 1, 1)
    shard, (x, ids, weights) = shard_experts(nm.Fp4Experts(**arguments(shape)), ("expert", rank, 2)), batch(shape, 3)
    for call, error, message in [
        ((x[:, :16], ids, weights), ValueError, r"x must be \[T, 32\]"),
        ((x, ids[:2], weights), ValueError, r"topk_ids must be \[3, k\]"),
        ((x, ids[:, :0], weights[:, :0]), ValueError, "k from 1 to 64"),
        ((x, ids, weights[:2]), ValueError, "topk_weights must be"),
        ((x.to("meta"), ids, weights), ValueError, "x is on meta and the layer's weights are on cpu"),
        ((x.double(), ids, weights), TypeError, "x must be bfloat16"),
        ((x, ids.bool(), weights), TypeError, "topk_ids must be int32 or int64"),
        ((x, ids, None), TypeError, "topk_weights must be a tensor"),
    ]:
        with pytest.raises(error, match=message):
            shard(*call)


@pytest.mark.parametrize(
    ("shard", "error", "message"),
    [
        ("expert", TypeError, r"must be \(kind, rank, size\)"),
        ((0, 2), TypeError, r"must be \(kind, rank, size\)"),
        ([], TypeError, r"must be \(kind, rank, size\)"),
        (("pipeline", 0, 2), ValueError, "kind must be 'expert' or 'tensor', got 'pipeline'"),
        (("expert", 2, 2), ValueError, "0 <= rank < size, got rank 2 and size 2"),
        (("tensor", -1, 2), ValueError, "0 <= rank < size"),
        (("tensor", 0, 0), ValueError, "0 <= rank < size"),
        (("tensor", 0.0, 2), TypeError, "must be integers"),
        (("tensor", True, 2), TypeError, "must be integers"),
        ([("expert", 0, 2), ("expert", 1, 2)], ValueError, "names the kind 'expert' twice"),
    ],
)
def test_a_bad_shard_is_refused_before_any_file_is_opened(shard, error, message, tmp_path):
    with pytest.raises(error, match=message):
        nm.load_experts(tmp_path / "absent", 0, shard=shard)


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_loaded_shards_of_every_dialect_are_those_of_the_loaded_layer(model):
    folder = checkpoints.MODELS / model
    expected = load_file(folder / "expected.safetensors")
    whole = nm.load_experts(folder, expected["layer"])
    call = expected["moe_x"], expected["moe_topk_ids"], expected["moe_topk_weights"]
    for sizes in (3, 1), (1, 3), (2, 2):
        loaded = [nm.load_experts(folder, expected["layer"], shard=share) for share in shares(*sizes)]
        assert worst_row_error(sum(shard(*call) for shard in loaded), expected["moe_out"]) < 1e-5
        for shard, share in zip(loaded, shares(*sizes), strict=True):
            assert_same_weights(shard, shard_experts(whole, share))


@pytest.mark.parametrize("method", ["nearest", "search"])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_shards_quantised_on_load_are_those_of_the_whole_matrices(format, method, tmp_path):
    stacks = checkpoints.random_stacks(3, 32, 160)
    checkpoints.write(tmp_path, checkpoints.per_expert(stacks, lambda w: {"weight": w}), checkpoints.config_for(stacks))
    whole = nm.Fp4Experts(*(nm.quantize(stack, format, method=method) for stack in stacks.values()))
    assert_same_weights(nm.load_experts(tmp_path, 0, quantize=format, method=method), whole)
    for share in shares(2, 3):
        shard = nm.load_experts(tmp_path, 0, quantize=format, method=method, shard=share)
        assert_same_weights(shard, shard_experts(whole, share))


def write_nvfp4(folder, *sizes):
    weights = checkpoints.quantized(checkpoints.random_stacks(*sizes), "nvfp4")
    tensors = checkpoints.per_expert(weights, checkpoints.ENCODINGS["modelopt_nvfp4"])
    return checkpoints.write(folder, tensors, checkpoints.config_for(weights))


@pytest.mark.parametrize(
    ("share", "part"),
    [(("expert", 1, 4), 1 / 4), (("tensor", 3, 4), 1 / 2), ([("expert", 1, 2), ("tensor", 1, 2)], 1 / 3)],
)
def test_a_rank_reads_only_its_share(share, part, tmp_path, monkeypatch):
    """Its experts' down matrices are read whole, since a slice of columns is thousands of short runs."""
    reads = checkpoints.noting_reads(monkeypatch)
    nm.load_experts(write_nvfp4(tmp_path, 8, 128, 128), 0, shard=share)
    assert sum(len(span) for _, span in reads) == pytest.approx(Shape(128, 128, 8, 1).layer_bytes * part, rel=0.01)


def test_a_bad_scale_is_placed_as_in_the_file(tmp_path):
    with checkpoints.editing_tensors(write_nvfp4(tmp_path, 2, 32, 64) / "model.safetensors") as tensors:
        tensors["model.layers.0.mlp.experts.1.down_proj.weight_scale"].view(torch.uint8)[5, 3] = 0x7F
    with pytest.raises(nm.CheckpointError, match=r"experts\.1\.down_proj\.weight_scale: the scale of row 5, block 3"):
        nm.load_experts(tmp_path, 0, shard=("tensor", 1, 2))


def test_cutting_a_layer_adds_little_more_than_the_shard():
    shape = Shape(1024, 1024, 48, 2)
    setup = f"""
from nibblemoe.measure.inputs import random_weights
from nibblemoe.measure.shapes import Shape
from nibblemoe.parallel import shard_experts
layer = nibblemoe.Fp4Experts(**random_weights({shape!r}).arguments())
shard_experts(layer, [("expert", 0, 48), ("tensor", 0, 2)])
"""
    assert peak_growth(setup, "shard_experts(layer, ('tensor', 1, 4))") < 0.4 * shape.layer_bytes


def test_the_share_of_tokens_that_need_a_rank():
    for experts, held, top_k in (6, 2, 2), (7, 1, 3), (5, 5, 1), (5, 4, 2), (5, 0, 2):
        picks = list(itertools.combinations(range(experts), top_k))
        assert share_of_tokens(experts, held, top_k) == pytest.approx(sum(min(p) < held for p in picks) / len(picks))
