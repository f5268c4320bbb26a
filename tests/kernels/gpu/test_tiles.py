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
from tests.builders import arguments, batch, check, on, run
from tests.kernels.tuning.test_fp4 import random_layers
from tools.tiles import covering_plans, most_top_k

PLANS = covering_plans()
PAIRS = torch.tensor([0, 1, 8, 9, 16, 17, 32, 33, 64, 65, 96, 97, 128, 129, 160, 161, 330])  # of each expert


def tiles(chosen):
    return {(type(chosen), "up", chosen.up), (type(chosen), "down", chosen.down)} if hasattr(chosen, "up") else {chosen}


def test_the_list_holds_every_tile_that_is_chosen():
    listed = set().union(*map(tiles, PLANS))
    gpus = cycle([*GPUS.values(), *(gpu_for(89, num_sms) for num_sms in (16, 24, 48, 58, 188))])
    for (layer, top_k), gpu in zip(random_layers(3000), gpus, strict=False):
        for tokens in 1, 2, 3, 5, 9, 20, 50, 150, 500, 3000:
            assert tiles(rules.experts(layer, tokens, top_k, gpu, False)) <= listed
        assert all(tiles(each) <= listed for each in rules.candidates(layer, layer.experts // 4 + 1, top_k, gpu, False))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("chosen", "options"),
    [
        *((chosen, {}) for chosen in PLANS),
        (rules.LARGE_WGMMA, {"activation": "gelu", "gated": False, "biases": True}),
        (rules.FP8_WGMMA, {"activation": "gelu"}),
    ],
)
def test_a_ragged_layer_on_both_sides_of_every_width(chosen, options, force):
    fp8, arch = getattr(chosen, "fp8", False), torch.cuda.get_device_capability()
    if (isinstance(chosen, plans.Wgmma) and arch != (9, 0)) or (fp8 and arch < (8, 9)):
        pytest.skip("this GPU lacks the instructions")
    force(experts=chosen)
    top_k = min(2, most_top_k(chosen))
    shape = Shape(1104, 1104, len(PAIRS), top_k, **options)
    ids = torch.arange(len(PAIRS)).repeat_interleave(PAIRS)
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))].view(-1, top_k)
    x, _, weights = batch(shape, len(ids), "cuda")
    call = x, ids.to("cuda", torch.int32), weights
    if fp8:
        given = on("cuda", arguments(shape))
        layer = Fp4Experts(**given, precision="w4a8")
        assert layer_error(layer, call, run(layer, *call), given) < TOLERANCE
    else:
        check(arguments(shape), call)
