"""The layers' gradients, against autograd through the reference."""

import os
import random
import weakref

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import nibblemoe as nm
from nibblemoe.formats.activation import ACTIVATIONS
from nibblemoe.measure.error import worst_row_error
from nibblemoe.measure.shapes import Shape
from nibblemoe.ops import frozen
from tests.builders import arguments, batch, gradients, on, poisoned, same_bits
from tests.layers.test_unpacked import build
from tests.ops.views import randn

SHAPE = Shape(64, 96, 5, 2, biases=True)
# A GPU's gradient has passed eight roundings to bfloat16, of 0.0017 each on average. The CPU rounds only the result.
TOLERANCES = {"cpu": {torch.float32: 1e-5, torch.bfloat16: 4e-3, torch.float16: 5e-4}, "cuda": {torch.bfloat16: 1.5e-2}}


def padded_batch(shape, tokens, device="cpu", dtype=torch.float32, seed=0):
    """Expert 1 is idle. Token 0 names one expert twice, token 1 none, and token 2 has a padding id."""
    x, ids, weights = batch(shape, tokens, device, dtype, seed)
    ids = ids.long().where(ids != 1, 0)
    ids[:1], ids[1:2], ids[2:3, 0] = 0, -1, 2**32
    return x, ids, weights.where((ids >= 0) & (ids < shape.experts), torch.nan)


def assert_gradients_match(layer, oracle, x, ids, weights):
    with poisoned():
        of_x, of_weights = found = gradients(layer, x, ids, weights)
    assert all(map(same_bits, found, gradients(layer, x, ids, weights)))
    expected = gradients(lambda *call: oracle(*call).to(x), x.float(), ids, weights)
    tolerance = TOLERANCES[x.device.type][x.dtype]
    assert (of_x.dtype, of_weights.dtype) == (x.dtype, weights.dtype)
    assert worst_row_error(of_x, expected[0]) < tolerance
    assert worst_row_error(of_weights.flatten(), expected[1].flatten()) < tolerance  # any one may cancel to nothing
    assert (of_weights[weights.isnan()] == 0).all()


def check(given, *call, **options):
    given = on(call[0].device, given) | options
    assert_gradients_match(nm.Fp4Experts(**given), lambda *call: nm.reference.fp4_experts(*call, **given), *call)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("limit", [None, 0.4])
def test_every_activation_and_clamp(activation, limit):
    shape = Shape(64, 32, 4, 3, activation=activation, biases=True)
    check(arguments(shape), *padded_batch(shape, 9), limit=limit)


@pytest.mark.parametrize("seed", range(12))
def test_random_layers(seed, monkeypatch):
    draw = random.Random(seed)
    experts, gated = draw.randint(1, 9), draw.random() < 0.7
    sizes = 32 * draw.randint(1, 3), 32 * draw.randint(1, 3), experts, draw.randint(1, experts)
    shape = Shape(*sizes, draw.choice(["nvfp4", "mxfp4"]), "silu" if gated else "relu2", draw.random() < 0.5, gated)
    monkeypatch.setitem(frozen.WEIGHTS_AT_ONCE, "cpu", draw.choice([1, 10_000, 10**9]))
    call = padded_batch(shape, draw.randint(1, 40), dtype=list(TOLERANCES["cpu"])[seed % 3], seed=seed)
    check(arguments(shape, seed), *call, weight_on_input=seed % 2 == 0)


@pytest.mark.parametrize("weight_on_input", [False, True])
def test_in_several_parts_on_each_device(device, weight_on_input, monkeypatch):
    monkeypatch.setitem(frozen.WEIGHTS_AT_ONCE, device, 3 * SHAPE.hidden * SHAPE.inner)
    check(arguments(SHAPE), *padded_batch(SHAPE, 20, device, torch.bfloat16), weight_on_input=weight_on_input)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, (48, 24)])
@pytest.mark.parametrize(
    "shape", [Shape(64, 80, 4, 2, biases=True), Shape(48, 32, 3, 2, "nvfp4", "relu2", gated=False)]
)
def test_experts_in_fp8_or_wider(shape, stored):
    layer, _, oracle = build(shape, stored, weight_on_input=not shape.gated)
    assert_gradients_match(layer, oracle, *padded_batch(shape, 11))


@pytest.mark.parametrize("groups", [(), (3,)])
def test_linear_layers(device, groups, monkeypatch):
    monkeypatch.setitem(frozen.WEIGHTS_AT_ONCE, device, 2 * 37 * 64)
    weight, bias = nm.quantize(randn(*groups, 37, 64)).to(device), randn(*groups, 37).to(device)
    kind, twin = (nm.Fp4GroupedLinear, "fp4_grouped_linear") if groups else (nm.Fp4Linear, "fp4_linear")
    for dtype, tolerance in TOLERANCES[device].items():
        x = randn(2, 5, *groups, 64, dtype=dtype).to(device)
        with poisoned():
            (found,) = gradients(kind(weight, bias), x)
        (expected,) = gradients(lambda x, to=dtype: getattr(nm.reference, twin)(x, weight, bias).to(to), x.float())
        assert found.dtype == dtype
        assert worst_row_error(found, expected) < tolerance


def test_no_tokens_no_experts_and_one_input_at_a_time():
    layer, (x, ids, weights) = nm.Fp4Experts(**arguments(SHAPE)), padded_batch(SHAPE, 6)
    assert [each.shape for each in gradients(layer, x[:0], ids[:0], weights[:0])] == [(0, 64), (0, 2)]
    assert gradients(nm.Fp4Linear(nm.quantize(randn(8, 64))), x[:0])[0].shape == (0, 64)
    assert not any(each.any() for each in gradients(layer, x, torch.full_like(ids, -1), weights))
    of_x, of_weights = gradients(layer, x, ids, weights)
    with torch.inference_mode():
        routing = ids.clone(), weights.clone()
    assert same_bits(*gradients(lambda x: layer(x, *routing), x), of_x)
    assert same_bits(*gradients(lambda weights: layer(x, ids, weights), weights), of_weights)


def block():
    """Both kinds of layer, each with a write to its output."""
    experts, linear = nm.Fp4Experts(**arguments(SHAPE)), nm.Fp4Linear(nm.quantize(randn(64, 64) / 8))
    return lambda x, ids, weights: experts(linear(x).mul_(2), ids, weights).add_(x)


def under_autocast(function):
    return torch.autocast("cpu")(function)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda function: lambda *call: checkpoint(function, *call, use_reentrant=False),
        lambda function: lambda *call: checkpoint(function, *call, use_reentrant=True),
        lambda function: torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True),
        under_autocast,
    ],
    ids=["checkpoint", "reentrant", "compiled", "autocast"],
)
def test_the_same_bits_however_it_is_run(wrap):
    function = block()
    torch.compiler.reset()
    wrapped = wrap(function)
    for tokens in 7, 10:
        call = padded_batch(SHAPE, tokens)
        assert same_bits(wrapped(call[0].clone().requires_grad_(), *call[1:]).detach(), function(*call))
        assert all(map(same_bits, gradients(wrapped, *call), gradients(function, *call)))


@pytest.mark.skipif(os.environ.get("NIBBLEMOE_ADAPTERS") != "all", reason="is for `make test-adapters`")
def test_under_inductor_with_any_number_of_tokens():
    function = block()
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for tokens in 7, 10:
        call = padded_batch(SHAPE, tokens)
        torch.testing.assert_close(gradients(compiled, *call), gradients(function, *call))


def test_only_the_inputs_are_saved_and_dequantised_weights_are_few_and_brief(monkeypatch):
    alive, sizes, saved, dequantize = weakref.WeakSet(), [], [], frozen.dequantize_fp4

    def watched(*given, **keywords):
        assert not alive
        alive.add((values := dequantize(*given, **keywords)).untyped_storage())
        sizes.append(len(values))
        return values

    monkeypatch.setattr(frozen, "dequantize_fp4", watched)
    monkeypatch.setitem(frozen.WEIGHTS_AT_ONCE, "cpu", 2 * SHAPE.hidden * SHAPE.inner)
    layer, (x, ids, weights) = nm.Fp4Experts(**arguments(SHAPE)), padded_batch(SHAPE, 30)
    with saved_tensors_hooks(lambda each: saved.append(each.untyped_storage().nbytes()) or each, lambda each: each):
        out = nm.Fp4Linear(nm.quantize(randn(8, 64)))(layer(x.requires_grad_(), ids, weights))
    assert (saved, sizes) == ([x.nbytes, ids.nbytes, weights.nbytes, 4], [])
    out.sum().backward()
    assert (sizes, len(alive)) == ([2, 2, 1, 1, 1, 1, 1], 0)  # down, then gate and up without the idle expert


@pytest.mark.parametrize("precision", ["w4a8", "w4a4", "w4i8"])
def test_rounded_activations_have_no_gradient(precision):
    x, ids, weights = batch(SHAPE, 3)
    experts = nm.Fp4Experts(**arguments(SHAPE), precision=precision)
    calls = [lambda x: experts(x, ids, weights)]
    if precision != "w4a8":
        calls.append(nm.Fp4Linear(nm.quantize(randn(8, 64)), precision=precision))
    if precision == "w4a4":
        calls.append(torch.compile(calls[0], backend="aot_eager", fullgraph=True))
    for call in calls:
        out = call(x.clone().requires_grad_())
        assert same_bits(out.detach(), call(x))
        with pytest.raises(RuntimeError, match=f"precision '{precision}', which unlike 'w4a16' .* no backward pass"):
            out.sum().backward()


def test_a_second_derivative_is_an_error():
    x, ids, weights = padded_batch(SHAPE, 3)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(block()(x.requires_grad_(), ids, weights).sum(), x, create_graph=True)
