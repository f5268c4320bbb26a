"""Layers split among real processes give what one process gives."""

import copy
import pickle
import random
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.utils.checkpoint import checkpoint

import nibblemoe as nm
from nibblemoe.measure.error import worst_row_error
from nibblemoe.measure.shapes import Shape
from nibblemoe.parallel import expert_parallel, tensor_parallel
from tests.builders import arguments, batch, fp4, gradients, identity, poisoned, same_bits
from tests.checkpoint.builders import MODELS
from tests.parallel.ranks import forms, held_bytes, on_ranks

SIZES = pytest.mark.parametrize("size", [2, 3, 4])
LAYERS = [
    (Shape(64, 96, 8, 2), {}),
    (Shape(64, 704, 5, 3), {"limit": 0.5}),
    (Shape(32, 160, 7, 4, "mxfp4", "swiglu_oai", biases=True), {"alpha": 1.2}),
    (Shape(48, 80, 13, 1, biases=True), {"weight_on_input": True}),
    (Shape(32, 48, 3, 2, activation="relu2", gated=False), {"batch_invariant": True}),
    (Shape(32, 16, 1, 1, biases=True), {}),  # all ranks but one are empty
]


def awkward_batch(shape, tokens, dtype, seed):
    """With repeated experts, padding ids whose weights are NaN, and strides."""
    x, ids, weights = batch(shape, tokens, dtype=dtype, seed=seed)
    ids = ids.long()
    for token, padding in zip(range(1, tokens, 2), (-1, shape.experts, 2**32, -(2**63)), strict=False):
        ids[token, 0], weights[token, 0] = padding, torch.nan
    return tuple(tensor.T.contiguous().T for tensor in (x, ids, weights))


@SIZES
def test_every_form_equals_one_process(size):
    on_ranks(size, _equals_one_process)


def _equals_one_process(rank, size):
    for name, (split, _, seed) in forms(rank, size).items():
        for shape, options in LAYERS:
            whole = nm.Fp4Experts(**arguments(shape), **options)
            layer = split(whole)
            uneven = [0, random.Random(seed).randint(2, 40), 1, 0 if seed == 1 else 9, 9 if seed == 1 else 0]
            cases = [(tokens, torch.float32, 1e-5) for tokens in uneven]
            for tokens, dtype, tolerance in [*cases, (9, torch.bfloat16, 1e-2), (9, torch.float16, 2e-3)]:
                call = awkward_batch(shape, tokens, dtype, seed)
                with poisoned():
                    out = layer(*call)
                error = worst_row_error(out, whole(*call))
                assert (out.dtype, error < tolerance) == (dtype, True), (name, shape, tokens, error)
                assert same_bits(out, layer(*call)), (name, shape, tokens)


@SIZES
def test_checkpoints_are_loaded_by_share(size):
    on_ranks(size, _loads_by_share)


def _loads_by_share(rank, size):
    for name, (split, shard, seed) in forms(rank, size).items():
        for folder in MODELS / "gptoss_mxfp4", MODELS / "modelopt_nvfp4_llama4", MODELS / "ct_nvfp4_qwen3_moe":
            expected = load_file(folder / "expected.safetensors")
            layer = split(nm.load_experts(folder, expected["layer"], shard=shard))
            out = layer(*(expected[f"moe_{key}"][seed:] for key in ("x", "topk_ids", "topk_weights")))
            assert worst_row_error(out, expected["moe_out"][seed:]) < 1e-5, (name, folder)


@SIZES
def test_a_rank_holds_its_share_of_the_bytes_and_lets_the_rest_go(size):
    on_ranks(size, _holds_its_share)


def _holds_its_share(rank, size):
    for name, (split, _, _) in forms(rank, size).items():
        whole = nm.Fp4Experts(**arguments(Shape(128, 192, 12, 2)))
        before, total, weights = whole.state_dict(), held_bytes(whole), weakref.ref(whole._up.weights)
        layer = split(whole)
        assert held_bytes(layer) == pytest.approx(total / size, rel=0.01), name
        assert all(same_bits(tensor, before[key]) for key, tensor in whole.state_dict().items()), name
        del whole
        assert weights() is None, name


def test_the_down_bias_is_added_once_in_one_reduction():
    on_ranks(4, _one_bias)


def _one_bias(rank, size):
    up, down = identity(64, 4), fp4(torch.zeros(4, 64, 64))
    whole = nm.Fp4Experts(up, up, down, down_bias=torch.ones(4, 64))
    for name, (split, _, _) in forms(rank, size).items():
        layer = split(whole)
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            out = layer(torch.ones(4, 64), torch.arange(4)[:, None], torch.ones(4, 1))
        assert torch.equal(out, torch.ones(4, 64)), name
        assert all_reduce.call_count == (name != "own tokens"), name


def test_a_token_goes_once_to_each_rank_that_it_needs():
    on_ranks(4, _goes_once)


def _goes_once(rank, size):
    shape = Shape(32, 32, 8, 3)
    whole = nm.Fp4Experts(**arguments(shape))
    layer, (x, _, weights) = expert_parallel(whole), batch(shape, 3, dtype=torch.float32, seed=rank)
    ids = torch.tensor([[2, 7, 3], [6, 7, 6], [-1, 8, -1]])
    arrived = []
    layer.shard.register_forward_pre_hook(lambda module, call: arrived.append(len(call[0])))
    assert worst_row_error(layer(x, ids, weights), whole(x, ids, weights)) < 1e-5
    assert arrived == [[0, 4, 0, 8][rank]], arrived
    assert layer.shard.local.total_experts == 5  # 9 of 14 tokens need a rank, so its 2 experts are as if 2 of 5


def test_batch_invariance_survives_the_collectives():
    on_ranks(4, _batch_invariant)


def _batch_invariant(rank, size):
    shape = Shape(64, 128, 8, 6)
    whole = nm.Fp4Experts(**arguments(shape), batch_invariant=True)
    for name, (split, _, seed) in forms(rank, size).items():
        layer, call = split(whole), batch(shape, 37, dtype=torch.float32, seed=seed)
        out = layer(*call)
        for rows in slice(0, 1), slice(20, 21), slice(30, 37):
            assert same_bits(layer(*(tensor[rows] for tensor in call)), out[rows]), name


def test_groups_that_are_not_the_world():
    on_ranks(4, _subgroups)


def _subgroups(rank, size):
    shape = Shape(32, 64, 6, 2, biases=True)
    whole, call = nm.Fp4Experts(**arguments(shape)), batch(shape, 5, dtype=torch.float32)
    three, (alone, _) = dist.new_group([1, 2, 3]), dist.new_subgroups(1)
    if rank == 0:
        with pytest.raises(ValueError, match="rank 0 is not a member of this group"):
            expert_parallel(whole, three)
    else:
        for layer in (
            expert_parallel(whole, three),
            tensor_parallel(expert_parallel(whole, three, replicated=True), alone),
            expert_parallel(tensor_parallel(whole, three), alone),
        ):
            assert worst_row_error(layer(*call), whole(*call)) < 1e-5, layer
    assert expert_parallel(whole, alone).shard.local is whole


def test_it_behaves_as_a_module():
    on_ranks(2, _as_a_module)


def _as_a_module(rank, size):
    shape = Shape(32, 64, 4, 2, "mxfp4", "swiglu_oai")
    whole = nm.Fp4Experts(**arguments(shape))
    for name, (split, _, seed) in forms(rank, size).items():
        layer, (x, *routing) = split(whole), batch(shape, 5, dtype=torch.float32, seed=seed)
        out = layer(x, *routing)
        for key in "num_experts", "hidden_size", "inner_size", "format", "activation", "limit", "precision", "device":
            assert getattr(layer, key) == getattr(whole, key), (name, key)
        layer.warmup(4, 2)
        other = split(nm.Fp4Experts(**arguments(shape, seed=1)))
        other.load_state_dict(layer.state_dict())
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=name != "own tokens", dynamic=True)
        for same in (
            other,
            copy.deepcopy(layer).to(torch.float16),
            split(pickle.loads(pickle.dumps(layer.shard))),
            compiled,
        ):
            with torch.inference_mode():
                assert same_bits(same(x, *routing), out), name
        assert same_bits(layer(x.clone().requires_grad_(), *routing).detach(), out), name
        assert all(map(same_bits, gradients(compiled, x, *routing), gradients(layer, x, *routing))), name
        with pytest.raises(TypeError, match="save its `shard` instead"):
            pickle.dumps(layer)


def test_gradients_equal_those_of_one_process():
    on_ranks(4, _gradients)


def _gradients(rank, size):
    for name, (split, _, seed) in forms(rank, size).items():
        for shape, options in LAYERS[2:]:
            whole = nm.Fp4Experts(**arguments(shape), **options)
            layer, call = split(whole), awkward_batch(shape, 0 if seed == 1 else 9 + seed, torch.float32, seed)
            found = gradients(layer, *call)
            for ours, expected in zip(found, gradients(whole, *call), strict=True):
                assert worst_row_error(ours.flatten(), expected.flatten()) < 1e-5, (name, shape)
            again = gradients(partial(checkpoint, layer, use_reentrant=False), *call)
            assert all(map(torch.equal, again, found)), (name, shape)

    shape = LAYERS[0][0]
    x, *routing = batch(shape, 3, seed=rank)
    out = expert_parallel(nm.Fp4Experts(**arguments(shape)))(x.requires_grad_(rank == 0), *routing)
    if rank == 0:
        with pytest.raises(RuntimeError, match="only some ranks want gradients"):
            out.sum().backward()
