"""What one GPU can show: NCCL with a world of one, and shards run in turn."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import nibblemoe as nm
from nibblemoe.measure.error import worst_row_error
from nibblemoe.measure.inputs import random_weights
from nibblemoe.measure.shapes import SHAPES, Shape
from nibblemoe.parallel import expert_parallel, shard_experts, tensor_parallel
from tests.builders import TOLERANCES, batch, run, same_bits

pytestmark = pytest.mark.gpu

SMALL = Shape(256, 128, 8, 3, biases=True)
CAPTURABLE = {
    "replicated": lambda layer, mesh: expert_parallel(layer, replicated=True),
    "tensor": lambda layer, mesh: tensor_parallel(layer),
    "both": lambda layer, mesh: tensor_parallel(expert_parallel(layer, mesh["ep"], replicated=True), mesh["tp"]),
}


@pytest.fixture(scope="module")
def mesh():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cuda", (1, 1), mesh_dim_names=("ep", "tp"))
    dist.destroy_process_group()


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_nccl_in_a_cuda_graph_whose_routing_changes(mesh, batch_invariant):
    given = random_weights(SMALL, "cuda").arguments()
    whole = nm.Fp4Experts(**given, batch_invariant=batch_invariant)
    for name, split in CAPTURABLE.items():
        layer, call, graph = split(whole, mesh), batch(SMALL, 4, "cuda"), torch.cuda.CUDAGraph()
        layer(*call)
        with torch.cuda.graph(graph):
            out = layer(*call)
        for seed in range(1, 4):
            for tensor, fresh in zip(call, batch(SMALL, 4, "cuda", seed=seed), strict=True):
                tensor.copy_(fresh)
            graph.replay()
            assert same_bits(out, whole(*call)), name
            assert worst_row_error(out, nm.reference.fp4_experts(*call, **given)) < TOLERANCES[torch.bfloat16], name
        graph.reset()  # NCCL does not close a group while a graph holds its work


def test_nccl_all_to_all(mesh, monkeypatch):
    given = random_weights(SMALL, "cuda").arguments()
    layer = tensor_parallel(expert_parallel(nm.Fp4Experts(**given), mesh["ep"]), mesh["tp"])
    for tokens in 0, 1, 3, 200:
        x, ids, weights = batch(SMALL, tokens, "cuda")
        ids[::3] = -1
        expected = nm.reference.fp4_experts(x, ids, weights, **given)
        assert worst_row_error(run(layer, x, ids, weights), expected) < TOLERANCES[torch.bfloat16], tokens
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match=r"cannot be captured in a CUDA graph.*replicated=True"):
        layer(x, ids, weights)


@pytest.mark.parametrize(("kind", "experts"), [("expert", 384), ("tensor", 48)])
def test_eight_shards_of_deepseek_v4_pro_sum_to_the_whole(kind, experts):
    """All its experts eight ways, and one eighth of them eight ways again, as on 64 GPUs."""
    shape = replace(SHAPES["deepseek-v4-pro"], experts=experts)
    if torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() < 2.5 * shape.layer_bytes:
        pytest.skip(f"needs {2.5 * shape.layer_bytes / 1e9:.0f} GB of GPU memory")
    given = random_weights(shape, "cuda").arguments() | {"limit": 10.0}
    whole, call = nm.Fp4Experts(**given), batch(shape, 1024, "cuda")
    assert len(call[1].unique()) == shape.experts
    expected = nm.reference.fp4_experts(*call, **given)
    del given
    total, first = torch.zeros_like(expected), torch.zeros_like(expected[:1])
    for rank in range(8):
        shard = shard_experts(whole, (kind, rank, 8))
        assert sum(buffer.nbytes for buffer in shard.buffers()) == pytest.approx(shape.layer_bytes / 8, rel=0.01)
        total += shard(*call)
        first += shard(*(tensor[:1] for tensor in call))
    assert worst_row_error(total, expected) < TOLERANCES[torch.bfloat16]
    assert worst_row_error(first, expected[:1]) < TOLERANCES[torch.bfloat16]
    assert worst_row_error(total, whole(*call)) < TOLERANCES[torch.bfloat16]
