"""precision="w4i8"."""

import pytest
import torch

import nibblemoe as nm
from nibblemoe.formats.spec import FORMATS
from nibblemoe.kernels.cpu import choice
from nibblemoe.measure.error import layer_error, worst_row_error
from nibblemoe.measure.shapes import Shape
from nibblemoe.ops.experts import check_device
from nibblemoe.reference.int8 import int8_rows
from tests.builders import arguments, batch, fp4, identity, same_bits
from tests.conftest import force_cpu_kernel


@pytest.fixture(params=choice.NAMES)
def kernel(request, monkeypatch):
    force_cpu_kernel(request.param, monkeypatch)


def test_the_reference_rounds_each_16_values_under_their_own_scale():
    x = torch.zeros(1, 32)
    x[0, :5], x[0, 16:18] = torch.tensor([127, 0.5, 1.5, -2.5, 3.4]), torch.tensor([-127.5, 1.6]) / 4
    expected = torch.zeros(1, 32)
    expected[0, :5], expected[0, 16:18] = torch.tensor([127, 0, 2, -2, 3]), torch.tensor([-127, 2]) * 129 / 512
    assert torch.equal(int8_rows(x), expected)


@pytest.mark.parametrize("format", FORMATS)
def test_tokens_are_rounded_as_the_reference_does(kernel, format):
    """Random values over the whole range, and every tie."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(400, 64, generator=generator) * torch.logspace(-44, 33, 400)[:, None]
    ties = torch.randint(-254, 255, (200, 64), generator=generator).index_fill(1, torch.arange(0, 64, 16), 254) / 2
    x, layer = torch.cat([x, ties, torch.zeros(1, 64)]), nm.Fp4Linear(identity(64, format=format)[0], precision="w4i8")
    assert torch.equal(layer(x), int8_rows(x))


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize(("code", "value"), [(7, 6), (15, -6), (0, 0)])
def test_the_largest_sums_do_not_saturate(kernel, tokens, code, value):
    layer = nm.Fp4Linear(fp4(torch.full((16, 32), code), format="mxfp4"), precision="w4i8")
    for sign in 1, -1:
        assert (layer(torch.full((tokens, 32), 127.0 * sign)) == 32 * 127 * value * sign).all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_token_only(kernel, bad):
    layer, x = nm.Fp4Linear(arguments(Shape(64, 32, 1, 1))["up"][0], precision="w4i8"), torch.ones(3, 64)
    x[1, 20] = bad
    assert layer(x).isnan().sum(1).tolist() == [0, 32, 0]


@pytest.mark.parametrize("format", FORMATS)
def test_a_layer_follows_its_reference_and_is_within_2_percent_of_w4a16(kernel, format):
    shape = Shape(256, 96, 4, 2, format, biases=True)
    given, call = arguments(shape), batch(shape, 50, dtype=torch.float32)
    layer = nm.Fp4Experts(**given, precision="w4i8", batch_invariant=True)
    out = layer(*call)
    assert layer_error(layer, call, out, given) < 1e-5
    assert 1e-3 < worst_row_error(out, nm.reference.fp4_experts(*call, **given)) < 0.02
    assert same_bits(layer(*(each[:1] for each in call)), out[:1])
    x, weight = call[0], given["up"][0]
    expected = nm.reference.fp4_linear(x, weight, precision="w4i8")
    assert worst_row_error(nm.Fp4Linear(weight, precision="w4i8")(x), expected) < 1e-5


def test_a_gpu_is_refused():
    with pytest.raises(RuntimeError, match="'w4i8' runs only on the CPU, not on cuda"):
        check_device("w4i8", torch.device("cuda"))
