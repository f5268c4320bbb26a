"""precision="w4a8"."""

import pytest
import torch

from nibblemoe import Fp4Experts, Fp4Tensor, quantize, reference
from nibblemoe.kernels.cpu import choice
from nibblemoe.measure.error import TOLERANCE, layer_error, tolerance
from nibblemoe.measure.shapes import Shape
from nibblemoe.reference.fp8 import fp8_rows, fp8_weights
from tests.builders import arguments, batch, fp4, identity, on, run, same_bits, to_first_expert

pytestmark = pytest.mark.parametrize(
    "backend", [*choice.NAMES, *(pytest.param(name, marks=pytest.mark.gpu) for name in ("wgmma", "mma"))], indirect=True
)
ALWAYS_FP8 = {"precision": "w4a8", "batch_invariant": True}
SHAPE = Shape(1104, 336, 4, 2)


@pytest.mark.parametrize(
    ("shape", "options", "dtype"),
    [
        (SHAPE, {}, torch.bfloat16),
        (Shape(2048, 768, 4, 2), {}, torch.bfloat16),
        (Shape(1120, 352, 4, 2, "mxfp4", "swiglu_oai", biases=True), {}, torch.float16),
        (SHAPE, {"weight_on_input": True}, torch.bfloat16),
    ],
)
def test_ragged_and_aligned_sizes_agree_with_the_reference(backend, shape, options, dtype):
    given = on(backend, arguments(shape) | options)
    layer = Fp4Experts(**given, precision="w4a8")
    for tokens in 100, 180, 290, 700:
        x, ids, weights = batch(shape, tokens, backend, dtype)
        ids[::7, 0], ids[5] = -1, 4
        x *= torch.logspace(-1, 1, tokens, device=backend)[:, None]
        out = run(layer, x, ids, weights)
        assert layer_error(layer, (x, ids, weights), out, given) < tolerance(layer, dtype)
        unrounded = reference.fp4_experts(x, ids, weights, **given)
        assert layer_error(layer, (x, ids, weights), unrounded, given) > tolerance(layer, dtype)


def test_the_check_sees_one_wrong_token_and_a_wrong_matrix_in_either_product(backend):
    given = on(backend, arguments(SHAPE))
    layer, call = Fp4Experts(**given, precision="w4a8"), batch(SHAPE, 200, backend)
    out, bound = layer(*call), tolerance(layer, torch.bfloat16)
    for name in "up", "down":
        scaled = Fp4Tensor(given[name].codes, given[name].scales, given[name].global_scale * (1 + 2 * bound))
        assert layer_error(layer, call, out, given | {name: scaled}) > bound
    out[77] *= 1 + 2 * bound
    assert layer_error(layer, call, out, given) > bound


@pytest.mark.parametrize(("format", "scale_bytes"), [("nvfp4", (0, 127)), ("nvfp4", (0, 40)), ("mxfp4", (100, 125))])
def test_weights_are_rounded_exactly_as_defined(backend, format, scale_bytes):
    """Every code under every scale, read off one-hot tokens."""
    generator = torch.Generator().manual_seed(0)
    scales = torch.randint(*scale_bytes, (1, 256, 256 // (16 if format == "nvfp4" else 32)), generator=generator)
    down = fp4(torch.randint(16, (1, 256, 256), generator=generator), scales, format=format)
    gate = fp4(torch.full((1, 256, 256), 2), global_scale=32.0, format=format)
    given = {"gate": gate, "up": identity(256, global_scale=1 / 32, format=format), "down": down}
    layer = Fp4Experts(**on(backend, given), **ALWAYS_FP8)
    out = run(layer, *to_first_expert(torch.eye(256, dtype=torch.bfloat16, device=backend)))
    assert torch.equal(out.T.float().cpu(), fp8_weights(down[0]))
    assert (fp8_weights(down[0]) - down[0].dequantize()).norm() < 0.03 * down.dequantize().norm()


def test_tokens_are_rounded_exactly_as_defined(backend):
    x = batch(Shape(1104, 16, 1, 1), 50, backend)[0].abs() * torch.logspace(-15, 15, 50, device=backend)[:, None]
    layer = Fp4Experts(None, identity(1104).to(backend), identity(1104).to(backend), "relu2", **ALWAYS_FP8)
    out = run(layer, *to_first_expert(x.bfloat16()))
    assert torch.equal(out.float(), fp8_rows(fp8_rows(x.bfloat16().float()).square()))


def test_error_is_under_half_of_that_of_fp4_activations(backend):
    generator = torch.Generator().manual_seed(0)
    gate, up, down = (quantize(torch.randn(1, 512, 512, generator=generator) / 20) for _ in range(3))
    x = torch.randn(64, 512, generator=generator).bfloat16()
    exact = reference.fp4_experts(*to_first_expert(x), gate, up, down)

    def product(rows, weight):
        return quantize(rows.float()).dequantize() @ weight[0].dequantize().T

    w4a4 = product(torch.nn.functional.silu(product(x, gate)) * product(x, up), down)
    layer = Fp4Experts(gate, up, down, precision="w4a8").to(backend)
    w4a8 = layer(*to_first_expert(x.to(backend))).cpu()
    assert (w4a8 - exact).norm() < 0.5 * (w4a4 - exact).norm()


def test_no_row_affects_another(backend):
    layer = Fp4Experts(**on(backend, arguments(SHAPE)), **ALWAYS_FP8)
    x, ids, weights = batch(SHAPE, 300, backend)
    before = layer(x, ids, weights)
    x[0], x[1], x[2], x[3] = 0, 1000 * x[1], float("nan"), float("inf")
    out = run(layer, x, ids, weights)
    assert not out[0].any()
    assert out[1].isfinite().all()
    assert not out[2:4].isfinite().any()
    assert same_bits(out[4:], before[4:])
    assert same_bits(layer(x[4:5], ids[4:5], weights[4:5]), before[4:5])


def test_wide_scales_and_small_batches_match_the_reference_of_the_precision_they_run_in(backend):
    shape = Shape(256, 192, 4, 2, "mxfp4")
    given = arguments(shape)
    scales = given["down"].scales.clone()
    scales.view(torch.uint8)[0, 0, 0] = 3
    for down, tokens in (given["down"], 2), (Fp4Tensor(given["down"].codes, scales), 200):
        layer = Fp4Experts(**on(backend, given | {"down": down}), precision="w4a8")
        call = batch(shape, tokens, backend)
        assert layer_error(layer, call, run(layer, *call)) < TOLERANCE
