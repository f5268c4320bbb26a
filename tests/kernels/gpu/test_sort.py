"""What the sort leaves in its scratch memory."""

import pytest
import torch

pytest.importorskip("triton")

from nibblemoe import Fp4Experts
from nibblemoe.kernels.gpu.moe import experts, schedule
from nibblemoe.kernels.tuning import fp4 as rules
from nibblemoe.measure.shapes import Shape
from tests.builders import arguments, batch, check, on, poisoned

pytestmark = pytest.mark.gpu


def stages(layer, x, ids, weights):
    """Each launch's arguments by name, after a call on the large-batch kernels."""
    device = experts.launcher(x.get_device())
    chosen = rules.gemm(layer._spec, *ids.shape, device.gpu, False)
    with poisoned():
        call = schedule.Call(layer._spec, x, ids, weights, layer._up.packed, layer._down.packed, torch.empty_like(x))
        launches = schedule.schedule(device.gpu, call, chosen).launches
    device.run(launches)
    return [dict(zip(launch.kernel.arg_names, launch.arguments, strict=False)) for launch in launches]


@pytest.mark.parametrize(("count", "tokens"), [(1, 8192), (7, 129), (256, 8192), (1024, 1000), (4096, 8192)])
def test_the_sort_places_each_valid_pair_once_and_tiles_cover_the_places(count, tokens):
    shape = Shape(64, 64, count, 1)
    generator = torch.Generator("cuda").manual_seed(0)
    ids = (torch.rand(tokens, 8, generator=generator, device="cuda") ** 3 * (count + 2)).int() - 1
    x = batch(shape, tokens, "cuda")[0]
    sort = stages(Fp4Experts(**on("cuda", arguments(shape))), x, ids, torch.ones(ids.shape, device="cuda"))[0]
    ids, pair_to_row, row_to_token, tiles = (
        tensor.flatten().cpu() for tensor in (ids, sort["pair_to_row"], sort["row_to_token"], sort["tiles"])
    )
    valid = (ids >= 0) & (ids < count)
    assert (pair_to_row[~valid] == -1).all()
    assert torch.equal(pair_to_row[valid].sort().values, torch.arange(int(valid.sum()), dtype=torch.int32))
    assert torch.equal(row_to_token[pair_to_row[valid]].long(), valid.nonzero()[:, 0] // 8)
    used = tiles[: int((tiles != 0).sum())].sort().values
    first, expert, pairs = used >> 32, used >> 16 & 0xFFFF, used & 0xFFFF
    assert torch.equal(first, pairs.cumsum(0) - pairs)
    assert torch.equal(expert.repeat_interleave(pairs)[pair_to_row[valid]], ids[valid].long())


def test_the_most_tiles_that_a_call_can_have():
    """One pair for each of 4096 experts, and all the others for one."""
    shape = Shape(64, 64, 4096, 64)
    x, _, weights = batch(shape, 1024, "cuda")
    ids = torch.arange(1 << 16, device="cuda").clamp(max=4095).view(1024, 64)
    check(arguments(shape), (x, ids, weights))
