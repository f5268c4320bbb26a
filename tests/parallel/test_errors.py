"""Mistakes reach every rank as an error, and nobody is left waiting."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import nibblemoe as nm
from nibblemoe.measure.error import worst_row_error
from nibblemoe.measure.shapes import Shape
from nibblemoe.parallel import expert_parallel, shard_experts, tensor_parallel
from tests.builders import arguments, batch, on
from tests.parallel.ranks import on_ranks

SHAPE = Shape(32, 64, 4, 2)
TIMEOUT = 2


def build(shape=SHAPE, **options):
    return nm.Fp4Experts(**arguments(shape), **options)


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match=r"no process group.*init_process_group"):
        expert_parallel(build())
    with pytest.raises(TypeError, match="must be an Fp4Experts or a model that holds some, got str"):
        tensor_parallel("layer")
    with pytest.raises(TypeError, match="replicated must be True or False, got 1"):
        expert_parallel(build(), replicated=1)


def test_every_rank_hears_of_one_rank_s_mistake_at_set_up():
    on_ranks(3, _one_odd_rank)


def _one_odd_rank(rank, size):
    odd_layers = {
        "rank 0 has experts=4 in the layer, and rank 2 has experts=5": build(Shape(32, 64, 5, 2)),
        "rank 2 has hidden=64": build(Shape(64, 64, 4, 2)),
        "rank 2 has inner=32": build(Shape(32, 32, 4, 2)),
        "rank 2 has format='mxfp4'": build(Shape(32, 64, 4, 2, "mxfp4")),
        "rank 2 has gated=False": build(Shape(32, 64, 4, 2, gated=False)),
        "rank 2 has limit=1.0": build(limit=1.0),
        "rank 2 has batch_invariant=True": build(batch_invariant=True),
        "rank 0 has 1 layers, and rank 2 has 2 layers": nn.Sequential(build(), build()),
        "on rank 2, this Linear holds no Fp4Experts": nn.Linear(1, 1),
        "on rank 2, the layer has no weights yet": nm.Fp4Experts(**on("meta", arguments(SHAPE))),
        r"on rank 2, the layer is the shard \('\w+', 0, 3\), and this rank's is \('\w+', 2, 3\)": shard_experts(
            build(), [("expert", 0, 3), ("tensor", 0, 3)]
        ),
    }
    for message, odd in odd_layers.items():
        for split in expert_parallel, tensor_parallel:
            with pytest.raises(ValueError, match=message):
                split(odd if rank == 2 else build())
    with pytest.raises(ValueError, match="rank 0 called expert_parallel, and rank 1 called tensor_parallel"):
        (tensor_parallel if rank == 1 else expert_parallel)(build())
    with pytest.raises(ValueError, match="rank 1 called expert_parallel with replicated=True"):
        expert_parallel(build(), replicated=rank == 1)

    model = nn.Sequential(build(), build(limit=1.0 + rank))
    with pytest.raises(ValueError, match=r"rank 0 has limit=1\.0 in 1, and rank 1 has limit=2\.0 in 1"):
        expert_parallel(model)
    assert all(isinstance(layer, nm.Fp4Experts) for layer in model)


def test_groups_must_be_the_dimensions_of_a_mesh():
    on_ranks(4, _wrong_groups)


def _wrong_groups(rank, size):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ep", "tp"))
    with pytest.raises(ValueError, match="one dimension of a mesh"):
        expert_parallel(build(), mesh)
    with pytest.raises(TypeError, match="group must be a ProcessGroup, a DeviceMesh or None, got list"):
        expert_parallel(build(), [0, 1])
    layer = expert_parallel(build(), mesh["ep"])
    with pytest.raises(ValueError, match="is expert-parallel already"):
        expert_parallel(layer, mesh["tp"])
    with pytest.raises(ValueError, match="in both its groups"):
        tensor_parallel(layer)
    with pytest.raises(ValueError, match=r"has shard=\('expert', 0, 4\).*has shard=\('expert', 1, 4\)"):
        tensor_parallel(shard_experts(build(), ("expert", rank, 4)))
    half_joined = expert_parallel(shard_experts(build(), ("tensor", mesh["tp"].get_local_rank(), 2)), mesh["ep"])
    with pytest.raises(RuntimeError, match=r"call nibblemoe\.parallel\.tensor_parallel as well"):
        half_joined(*batch(SHAPE, 2))


def test_calls_that_do_not_match_leave_the_group_usable():
    on_ranks(2, _bad_calls)


def _bad_calls(rank, size):
    whole = build()
    layer, (x, ids, weights) = expert_parallel(whole), batch(SHAPE, 3, dtype=torch.float32, seed=rank)
    with pytest.raises(ValueError, match=r"rank 0 has top-1 and torch\.float32, and rank 1 has top-2"):
        layer(x, ids[:, : rank + 1], weights[:, : rank + 1])
    with pytest.raises(ValueError, match=r"rank 1 has top-2 and torch\.bfloat16"):
        layer(x.bfloat16() if rank else x, ids, weights)
    with pytest.raises(ValueError, match=r"x must be \[T, 32\], got \(3, 16\)"):
        layer(x[:, :16], ids, weights)
    with pytest.raises(TypeError, match="topk_ids must be int32 or int64"):
        layer(x, weights, ids)
    assert worst_row_error(layer(x, ids, weights), whole(x, ids, weights)) < 1e-5


@pytest.mark.parametrize("fate", ["exits", "stalls"])
@pytest.mark.parametrize("form", ["own tokens", "replicated", "tensor"])
def test_a_lost_rank_is_an_error_within_the_time_out(form, fate, tmp_path):
    on_ranks(3, _loses_a_rank, form, fate, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "2"]


def _loses_a_rank(rank, size, form, fate, reports):
    whole, call = build(), batch(SHAPE, 8)
    layer = tensor_parallel(whole) if form == "tensor" else expert_parallel(whole, replicated=form == "replicated")
    whole(*call)
    layer(*call)
    dist.barrier()
    dist.group.WORLD.set_timeout(timedelta(seconds=TIMEOUT))  # only now, since a busy machine starts ranks slowly
    if rank == 1:
        deadline = time.monotonic() + 30 * TIMEOUT
        while fate == "stalls" and len(list(reports.iterdir())) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        os._exit(0 if time.monotonic() < deadline else 1)
    with pytest.raises(RuntimeError):
        layer(*call)
    (reports / str(rank)).touch()
