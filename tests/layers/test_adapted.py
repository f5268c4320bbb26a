"""Experts with low-rank updates, against autograd through weights that have the updates added."""

from functools import partial

import pytest
import torch

import nibblemoe as nm
from nibblemoe.generation import graph
from nibblemoe.kernels.spec import LowRank
from nibblemoe.layers.adapted import run_adapted
from nibblemoe.measure.error import worst_row_error
from nibblemoe.measure.shapes import Shape
from nibblemoe.ops.lora import add_low_rank, as_operands
from tests.builders import arguments, batch, gradients, on, poisoned, run, same_bits
from tests.layers.test_backward import SHAPE, TOLERANCES, padded_batch
from tests.layers.test_unpacked import build
from tests.ops.views import randn


def factors(shape, rank):
    """a and b of the up GEMM, then of the down GEMM. b has the experts on its last axis, as in PEFT."""
    sizes = (2 * shape.inner, shape.hidden), (shape.hidden, shape.inner)
    pairs = ((randn(shape.experts, rank, k) / k**0.5, randn(n, rank, shape.experts).permute(2, 0, 1)) for n, k in sizes)
    return [each for pair in pairs for each in pair]


def adapted(layer):
    def run(x, ids, weights, *own):
        return run_adapted(layer, [("up", LowRank(*own[:2], 0.25)), ("down", LowRank(*own[2:], 0.5))], x, ids, weights)

    return run


def merged(gate_up, down):
    def run(x, ids, weights, *own):
        return nm.reference.dense_experts(x, ids, weights, gate_up + own[1] @ own[0] / 4, down + own[3] @ own[2] / 2)

    return run


def check(layer, gate_up, down, x, *rest):
    ours, oracle, tolerance = adapted(layer), merged(gate_up, down), TOLERANCES[x.device.type][x.dtype]
    with poisoned():
        out, found = ours(x, *rest), gradients(ours, x, *rest)
    assert worst_row_error(out, oracle(x.float(), *rest)) < tolerance
    assert all(map(same_bits, found, gradients(ours, x, *rest)))
    for one, expected in zip(found, gradients(oracle, x.float(), *rest), strict=True):
        rows = len(one) if one.ndim == 3 else 1  # each expert's own, so that the idle one's must be zeros
        assert worst_row_error(one.reshape(rows, -1), expected.reshape(rows, -1)) < tolerance


def test_output_and_gradients(device):
    shape = Shape(SHAPE.hidden, SHAPE.inner, SHAPE.experts, SHAPE.top_k)
    given = on(device, arguments(shape))
    stacks = torch.cat([given["gate"].dequantize(), given["up"].dequantize()], 1), given["down"].dequantize()
    call = padded_batch(shape, 20, device, torch.bfloat16 if device == "cuda" else torch.float32)
    check(nm.Fp4Experts(**given), *stacks, *call, *(each.to(device) for each in factors(shape, 3)))


@pytest.mark.gpu
@pytest.mark.parametrize(("hidden", "inner", "rank"), [(208, 80, 20), (2304, 256, 70)])
def test_tiles_of_every_size(hidden, inner, rank):
    shape = Shape(hidden, inner, 5, 2)
    given = on("cuda", arguments(shape))
    stacks = torch.cat([given["gate"].dequantize(), given["up"].dequantize()], 1), given["down"].dequantize()
    own = (each.cuda() / 2 for each in factors(shape, rank))
    check(nm.Fp4Experts(**given), *stacks, *padded_batch(shape, 500, "cuda", torch.bfloat16), *own)


@pytest.mark.gpu
@pytest.mark.parametrize("gemms", [["up"], ["down"], ["up", "down"]])
@pytest.mark.parametrize(
    ("shape", "rank", "options"),
    [
        (Shape(2304, 256, 6, 3), 16, {}),
        (Shape(96, 160, 6, 2, "mxfp4", "swiglu_oai", biases=True), 3, {}),
        (Shape(208, 80, 6, 2, activation="relu2", gated=False), 70, {"weight_on_input": True}),
    ],
)
def test_a_step_against_the_stages_on_the_cpu(shape, rank, options, gemms):
    given, (a, b, *down) = arguments(shape), (each.bfloat16() / 2 for each in factors(shape, rank))
    updates = {"up": LowRank(a, b[:, : shape.inner * (1 + shape.gated)], 0.25, shape.biases), "down": LowRank(*down, 1)}

    def result(device, dtype, x, *rest):
        moved = [
            (gemm, LowRank(*(each.to(device, dtype) for each in updates[gemm][:2]), *updates[gemm][2:]))
            for gemm in gemms
        ]
        layer = partial(run_adapted, nm.Fp4Experts(**on(device, given), **options), moved)
        return run(layer, x.to(device, dtype), *(each.to(device) for each in rest)).cpu()

    for tokens in 1, 11:
        call = padded_batch(shape, tokens, "cpu", torch.bfloat16) if tokens > 1 else batch(shape, 1)
        assert worst_row_error(result("cuda", torch.bfloat16, *call), result("cpu", torch.float32, *call)) < 8e-3


def test_fp8_experts_take_updates_and_stay_out_of_graphs():
    shape = Shape(48, 32, 3, 2)
    layer, given, _ = build(shape, (16, 24))
    gate, up, down = (
        torch.stack([each[role].weight.dequantize() for each in given]) for role in ("gate", "up", "down")
    )
    call = *padded_batch(shape, 9), *factors(shape, 2)
    check(layer, torch.cat([gate, up], 1), down, *call)
    with pytest.raises(graph.NotCapturable, match="grouped_unpacked_matmul"), graph.NoWaiting():
        adapted(layer)(*call)


def test_no_tokens_give_gradients_of_zero():
    x, ids, weights = (each[:0] for each in padded_batch(SHAPE, 3))
    own = factors(SHAPE, 2)
    found = gradients(adapted(nm.Fp4Experts(**arguments(SHAPE))), x, ids, weights, *own)
    assert all(torch.equal(one, torch.zeros_like(other)) for one, other in zip(found[2:], own, strict=True))


def test_a_loaded_adapter_gives_the_bits_of_the_trained_one():
    """Loading lays B out rank by rank, and the CPU's BLAS sums in an order that follows the layout."""
    generator = torch.Generator().manual_seed(0)
    rows, a, b = (torch.randn(shape, generator=generator) for shape in ((15, 64), (5, 8, 64), (1024, 8, 5)))
    trained, offsets = b.permute(2, 0, 1), torch.tensor([0, 1, 3, 6, 10, 15], dtype=torch.int32)
    sums = torch.zeros(2, 15, 1024)
    for out, factor in zip(sums, (trained, trained.mT.contiguous().mT), strict=True):
        add_low_rank(out, rows, as_operands(LowRank(a, factor, 2.0), rows), offsets)
    assert sums.any()
    assert torch.equal(*sums)
