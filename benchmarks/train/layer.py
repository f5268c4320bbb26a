"""One layer, forward and backward. Both sides are eager, and start from float32 adapters as PEFT holds them."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.nn import functional

import nibblemoe as nm
from benchmarks.train.timer import seconds
from nibblemoe.checkpoint.adapter.experts import Stacking
from nibblemoe.kernels.spec import LowRank
from nibblemoe.layers.adapted import run_adapted
from nibblemoe.measure.inputs import random_weights
from nibblemoe.measure.shapes import SHAPES, Shape

RANK, TOLERANCE = 16, 2e-2  # of each whole gradient; both sides round to bfloat16 about ten times


def _grouped_mm(stacks, updates, x, ids, weights):
    experts, row_to_pair = ids.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(1, len(stacks["up"]) + 1).to(experts), out_int32=True)

    def project(rows, gemm):
        out = torch._grouped_mm(rows, stacks[gemm].mT, ends)
        for a, b, scale, _ in (update for own, update in updates if own == gemm):
            a, b = (each.to(rows.dtype, memory_format=torch.contiguous_format) for each in (a, b))
            out = out.add(torch._grouped_mm(torch._grouped_mm(rows, a.mT, ends), b.mT, ends), alpha=scale)
        return out

    gate, up = project(x[row_to_pair // ids.shape[1]], "up").chunk(2, 1)
    rows = project(functional.silu(gate) * up, "down")[row_to_pair.argsort()]
    return (rows.unflatten(0, ids.shape) * weights[..., None].to(rows.dtype)).sum(1)


def measure(device: torch.device, tiny: bool) -> Iterator[str]:
    shape, tokens = (Shape(64, 32, 4, 2), 16) if tiny else (SHAPES["qwen3-30b"], 4096)
    layer = nm.Fp4Experts(**random_weights(shape, device).arguments())
    stacks = {"up": nm.ops.dequantize_fp4(layer.packed_gate_up), "down": nm.ops.dequantize_fp4(layer.packed_down)}
    stacking = Stacking(shape.experts, shape.hidden, shape.inner, True, False, False, False)
    torch.manual_seed(0)
    with device:
        x, gradient = torch.randn(2, tokens, shape.hidden, dtype=torch.bfloat16)
        weights, ids = torch.randn(tokens, shape.experts).softmax(1).topk(shape.top_k)
        sizes, width = {gemm: stacking.shape(gemm) for gemm in stacks}, shape.experts * RANK
        factors = {gemm: (torch.randn(width, k) / k**0.5, torch.randn(n, width) / 20) for gemm, (n, k) in sizes.items()}

    def both_passes(forward, adapters):
        leaves = [each.requires_grad_() for each in (x, weights, *(one for pair in adapters.values() for one in pair))]
        updates = [(gemm, LowRank(*stacking.unstack(*pair, False), 2.0)) for gemm, pair in adapters.items()]
        out = forward(updates, x, ids, weights)
        return out.detach(), *torch.autograd.grad(out, leaves, gradient)

    for name, ours, adapters in (
        ("with adapters", partial(run_adapted, layer), factors),
        ("without", lambda _, *call: layer(*call), {}),
    ):
        sides = [partial(both_passes, forward, adapters) for forward in (ours, partial(_grouped_mm, stacks))]
        pairs = zip(*(side() for side in sides), strict=True)
        error = torch.stack([(one.float() - other.float()).norm() / other.float().norm() for one, other in pairs]).max()
        if not error < TOLERANCE:
            raise SystemExit(f"layer {name}: a result is {error:.1%} away from that of bf16")
        own, theirs = (1e3 * seconds(side, 1 if tiny else 20) for side in sides)
        times = f"{own:.2f} ms, bf16 {theirs:.2f} ms, speed-up {theirs / own:.2f}"
        yield f"layer {name}, {tokens} tokens: {times}; error {error:.2%}"
