"""The norms against float64."""

import pytest
import torch

from nibblemoe.ops.norm import fused_add_rms_norm, rms_norm
from nibblemoe.reference import norm as reference
from tests.ops.views import LAYOUTS, assert_rounded_once, filler_is_intact, placed, randn, repeated


def exact(x, weight, eps):
    return torch.nn.functional.rms_norm(x.double(), weight.shape, weight.double(), eps)


@pytest.mark.parametrize(
    ("shape", "dtype", "weight_dtype"),
    [
        ((4, 2048), torch.float16, torch.float16),
        ((67, 7168), torch.bfloat16, torch.bfloat16),
        ((3, 7, 128), torch.bfloat16, torch.float32),
        ((1001,), torch.float32, torch.float32),
        ((5, 1), torch.float16, torch.float16),
        ((2, 33000), torch.bfloat16, torch.bfloat16),
        ((0, 64), torch.bfloat16, torch.bfloat16),
    ],
)
def test_norms_round_once(device, shape, dtype, weight_dtype):
    x, residual = randn(*shape, dtype=dtype), randn(*shape, dtype=dtype, seed=1)
    weight = randn(shape[-1], dtype=weight_dtype, seed=2)
    given = [value.to(device) for value in (x, residual, weight)]
    assert_rounded_once(repeated(rms_norm, given[0], given[2], 0.25), exact(x, weight, 0.25), dtype)
    for out, total in repeated(fused_add_rms_norm, *given), reference.fused_add_rms_norm(x, residual, weight):
        assert torch.equal(total, x + residual)
        assert_rounded_once(out, exact(total, weight, 1e-6), dtype)
    assert torch.equal(given[0].cpu(), x)
    assert torch.equal(given[1].cpu(), residual)


@pytest.mark.parametrize(("layout", "hidden"), [*((layout, 200) for layout in LAYOUTS), ("sliced", 33000)])
def test_writes_views_and_nothing_around_them(device, layout, hidden):
    x, residual, weight = (
        randn(*shape, dtype=torch.bfloat16, seed=i) for i, shape in enumerate([(5, hidden)] * 2 + [(hidden,)])
    )
    x_view, residual_view, gains, out = (placed(value, device, layout) for value in (x, residual, weight, x * 0))
    assert rms_norm(x_view, gains, out=out) is out
    assert_rounded_once(out, exact(x, weight, 1e-6), x.dtype)
    results = fused_add_rms_norm(x_view, residual_view, gains, inplace=True)
    assert results[0] is x_view
    assert results[1] is residual_view
    assert torch.equal(residual_view.cpu(), x + residual)
    rms_norm(residual_view, gains, out=residual_view)
    for view in x_view, residual_view:
        assert_rounded_once(view, exact(x + residual, weight, 1e-6), x.dtype)
    assert all(map(filler_is_intact, (x_view, residual_view, out)))


def test_normalises_the_heads_of_a_fused_projection_in_place(device):
    qkv, weight = randn(3, 7, 128, dtype=torch.bfloat16), randn(128)
    given = placed(qkv, device)
    rms_norm(given[:, :4], weight.to(device), out=given[:, :4])
    assert_rounded_once(given[:, :4], exact(qkv[:, :4], weight, 1e-6), qkv.dtype)
    assert torch.equal(given[:, 4:].cpu(), qkv[:, 4:])


def test_rows_are_apart_and_squares_do_not_overflow(device):
    x = torch.tensor([60000, 0, torch.nan, -3], dtype=torch.float16)[:, None].repeat(1, 2048)
    out = repeated(rms_norm, x.to(device), x.new_ones(2048, device=device))
    torch.testing.assert_close(out, x.sign().where(~x.isnan(), x), rtol=0, atol=0, equal_nan=True)
