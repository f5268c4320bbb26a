from dataclasses import replace

import pytest
import torch

from nibblemoe import reference
from nibblemoe.measure.inputs import ROUTINGS, random_calls, random_weights
from nibblemoe.measure.shapes import SHAPES, Shape

SHAPE = Shape(64, 32, 64, 4)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("gated", [True, False])
def test_a_shape_counts_the_bytes_of_its_weights(format, gated):
    shape = replace(SHAPE, format=format, gated=gated)
    weights = random_weights(shape)
    stacks = [stack for stack in (weights.gate, weights.up, weights.down) if stack is not None]
    assert shape.layer_bytes == sum(stack.codes.nbytes + stack.scales.nbytes for stack in stacks)


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_outputs_are_of_order_one(name, format, device):
    shape = replace(SHAPES[name], inner=min(SHAPES[name].inner, 512), experts=2, top_k=2, format=format)
    (call,) = random_calls(shape, 4, device=device)
    out = reference.fp4_experts(*call, **random_weights(shape, device).arguments())
    assert 0.3 < out.square().mean().sqrt() < 6


def test_every_code_appears_equally_often_in_every_byte_of_a_word():
    codes = random_weights(Shape(1024, 256, 4, 1)).up.codes.view(-1, 8)
    for column in codes.T:
        counts = torch.bincount(column, minlength=256)
        assert counts.min() > 0.6 * len(codes) / 256


def test_the_seed_decides_everything(device):
    def draw(seed):
        weights = random_weights(replace(SHAPE, biases=True), device, seed)
        return [weights.down.dequantize(), weights.up_bias, *random_calls(SHAPE, 8, device=device, seed=seed)[0]]

    assert all(map(torch.equal, draw(1), draw(1)))
    assert not any(map(torch.equal, draw(1), draw(2)))


@pytest.mark.parametrize("routing", ROUTINGS)
def test_a_routing_is_one_a_router_could_give(routing):
    first, second = random_calls(SHAPE, 500, 2, routing)
    chosen = first.ids[:, :, None] == torch.arange(SHAPE.experts)
    assert chosen.sum(1).max() == 1
    assert torch.equal(chosen.any(2), first.ids != -1)
    assert (first.ids == -1).any() == (routing == "remote")
    torch.testing.assert_close(first.weights.sum(1), torch.ones(500))
    assert not torch.equal(first.ids, second.ids)


@pytest.mark.parametrize(("routing", "share"), [("uniform", 4 / 64), ("skewed", 1 / 2)])
def test_the_share_of_the_four_busiest_experts(routing, share):
    ids = random_calls(SHAPE, 8000, 1, routing)[0].ids.flatten()
    assert torch.bincount(ids).topk(4).values.sum() / len(ids) == pytest.approx(share, abs=0.015)


def test_seven_of_eight_remote_ids_are_elsewhere():
    ids = random_calls(SHAPE, 8000, 1, "remote")[0].ids
    assert (ids == -1).float().mean() == pytest.approx(7 / 8, abs=0.01)
