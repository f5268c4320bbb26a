"""Each tile that ships, whichever layer the rules keep it for."""

from itertools import cycle

import pytest
import torch

from nibblemoe import Fp4Experts
from nibblemoe.kernels.tuning import fp4 as rules
from nibblemoe.kernels.tuning import plans
from nibblemoe.kernels.tuning.device import GPUS, gpu_for
from nibblemoe.measure.error import TOLERANCE, layer_error
from nibblemoe.measure.shapes import Shape
from tests.builders import arguments, batch, check, on, run, same_bits
from tests.kernels.tuning.test_fp4 import random_layers
from tools.tiles import covering_plans, most_top_k

PLANS = covering_plans()
WGMMAS = [each for each in PLANS if isinstance(each, plans.Wgmma)]


def tiles(chosen):
    return {(type(chosen), "up", chosen.up), (type(chosen), "down", chosen.down)} if hasattr(chosen, "up") else {chosen}


def test_the_list_holds_every_tile_that_is_chosen():
    listed = set().union(*map(tiles, PLANS))
    gpus = cycle([*GPUS.values(), *(gpu_for(89, num_sms) for num_sms in (16, 24, 48, 58, 188))])
    for (layer, top_k), gpu in zip(random_layers(3000), gpus, strict=False):
        for tokens in 1, 2, 3, 5, 9, 20, 50, 150, 500, 3000:
            assert tiles(rules.experts(layer, tokens, top_k, gpu, False)) <= listed
        assert all(tiles(each) <= listed for each in rules.candidates(layer, layer.experts // 4 + 1, top_k, gpu, False))


def ragged_call(chosen, force, **options):
    """The shape and a call, in which experts have as many pairs as each width holds, and one more."""
    arch = torch.cuda.get_device_capability()
    if (chosen in WGMMAS and arch != (9, 0)) or (getattr(chosen, "fp8", False) and arch < (8, 9)):
        pytest.skip("this GPU lacks the instructions")
    force(experts=chosen)
    widths = sorted({0, 8, 16, 32, 64, 96, 128, 160, *getattr(chosen, "widths", ())})
    pairs = torch.tensor([*(width + more for width in widths for more in (0, 1)), 330 + len(widths) % 2])
    shape = Shape(1104, 1104, len(pairs), min(2, most_top_k(chosen)), **options)
    ids = torch.arange(len(pairs)).repeat_interleave(pairs)
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))].view(-1, shape.top_k)
    x, _, weights = batch(shape, len(ids), "cuda")
    return shape, (x, ids.to("cuda", torch.int32), weights)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("chosen", "options", "weight_on_input"),
    [
        *((chosen, {}, False) for chosen in PLANS),
        *((chosen, {"biases": True}, True) for chosen in WGMMAS),
        (rules.LARGE_WGMMA, {"activation": "gelu", "gated": False, "biases": True}, False),
        (rules.FP8_WGMMA, {"activation": "gelu"}, False),
    ],
)
def test_a_ragged_layer_on_both_sides_of_every_width(chosen, options, weight_on_input, force):
    shape, call = ragged_call(chosen, force, **options)
    given = on("cuda", arguments(shape)) | {"weight_on_input": weight_on_input}
    if getattr(chosen, "fp8", False):
        layer = Fp4Experts(**given, precision="w4a8")
        assert layer_error(layer, call, run(layer, *call), given) < TOLERANCE
    else:
        check(given, call)


@pytest.mark.gpu
@pytest.mark.parametrize("chosen", WGMMAS)
def test_nan_reaches_no_later_tile_through_the_stages_or_the_accumulators(chosen, force):
    shape, (x, ids, weights) = ragged_call(chosen, force)
    x, ids, weights = (each.repeat(3, 1) for each in (x, ids, weights))  # several tiles for every program
    layer = Fp4Experts(**on("cuda", arguments(shape)), precision="w4a8" if chosen.fp8 else "w4a16")
    bad = torch.arange(len(x), device="cuda") % 3 == 0
    out = run(layer, x.masked_fill(bad[:, None], torch.nan), ids, weights)
    assert not out[bad].isfinite().any()
    assert same_bits(out[~bad], layer(x, ids, weights)[~bad])
