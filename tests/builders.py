"""Layers with known contents, and the checks that the layer's tests share."""

from contextlib import contextmanager

import torch

from nibblemoe import Fp4Experts, Fp4Tensor, reference
from nibblemoe.formats.spec import FORMATS
from nibblemoe.measure.error import worst_row_error
from nibblemoe.measure.inputs import random_weights

# The worst row's relative error. One rounding to bfloat16 costs 0.0017 on average, and a GPU result has had three.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 8e-3, torch.float16: 6e-3}
ONE = {"nvfp4": 0x38, "mxfp4": 127}  # the scale byte that means 1


def fp4(nibbles, scale_bytes=None, global_scale=1.0, format="nvfp4"):
    """An Fp4Tensor from codes [..., N, K] and scale bytes that broadcast over the blocks."""
    spec, nibbles = FORMATS[format], torch.as_tensor(nibbles).to(torch.uint8)
    scales = torch.as_tensor(ONE[format] if scale_bytes is None else scale_bytes).to(torch.uint8)
    scales = scales.expand(*nibbles.shape[:-1], nibbles.shape[-1] // spec.block).contiguous()
    return Fp4Tensor(nibbles[..., 0::2] | nibbles[..., 1::2] << 4, scales.view(spec.scale_dtype), global_scale)


def identity(size, experts=1, **keywords):
    return fp4(2 * torch.eye(size).expand(experts, size, size), **keywords)


def arguments(shape, seed=0):
    """Random weights in which gate, up and down of every expert have global scales of their own."""
    given = random_weights(shape, seed=seed).arguments()
    generator = torch.Generator().manual_seed(seed)
    for name in "gate", "up", "down":
        if (weight := given[name]) is not None:
            spread = 0.5 + torch.rand(shape.experts, generator=generator)
            given[name] = Fp4Tensor(weight.codes, weight.scales, weight.global_scale * spread)
    return given


def on(device, given):
    return {name: value.to(device) if hasattr(value, "to") else value for name, value in given.items()}


def batch(shape, tokens, device="cpu", dtype=torch.bfloat16, seed=0):
    generator = torch.Generator(device).manual_seed(seed)
    x = torch.randn(tokens, shape.hidden, generator=generator, device=device).to(dtype)
    ids = torch.randint(shape.experts, (tokens, shape.top_k), generator=generator, dtype=torch.int32, device=device)
    return x, ids, 0.1 + torch.rand(tokens, shape.top_k, generator=generator, device=device)


def to_first_expert(x):
    return x, x.new_zeros(len(x), 1, dtype=torch.int32), x.new_ones(len(x), 1, dtype=torch.float32)


@contextmanager
def poisoned():
    """New tensors start as NaN or as the largest integer."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def run(layer, x, ids, weights):
    """The layer's output from poisoned buffers, which a second call must repeat bit for bit."""
    with poisoned():
        out = layer(x, ids, weights)
    assert (out.shape, out.dtype, out.device) == (x.shape, x.dtype, x.device)
    assert same_bits(out, layer(x, ids, weights))
    return out


def gradients(function, *call):
    """For each floating-point argument, under a gradient of the output that any dtype holds exactly."""
    call = [each.detach().requires_grad_(each.is_floating_point()) for each in call]
    out = function(*call)
    out.backward((torch.randint(-32, 33, out.shape, generator=torch.Generator().manual_seed(0)) / 16).to(out))
    return [each.grad for each in call if each.requires_grad]


def same_bits(a, b):
    return a.dtype == b.dtype and torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


def check(given, *calls, **options):
    """Build a layer on the calls' device, and compare its whole output with the reference for each call."""
    given = on(calls[0][0].device, given)
    with poisoned():
        layer = Fp4Experts(**given, **options)
    for call in calls:
        error = worst_row_error(run(layer, *call), reference.fp4_experts(*call, **given))
        assert error < TOLERANCES[call[0].dtype], f"{len(call[0])} tokens"
    return layer
