"""`silu_and_mul` against float64."""

import pytest
import torch

from nibblemoe.ops.swiglu import silu_and_mul
from tests.ops.views import LAYOUTS, assert_rounded_once, filler_is_intact, placed, randn, repeated


def exact(x):
    gate, up = x.double().chunk(2, -1)
    return gate / (1 + torch.exp(-gate)) * up


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((4, 256), torch.float16),
        ((2, 33, 5760), torch.bfloat16),
        ((14,), torch.float32),
        ((1500, 2), torch.bfloat16),
        ((0, 64), torch.float16),
    ],
)
def test_rounds_once(device, shape, dtype):
    x = 4 * randn(*shape, dtype=dtype)
    assert_rounded_once(repeated(silu_and_mul, x.to(device)), exact(x), dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_reads_and_writes_views(device, layout):
    x = randn(37, 400, dtype=torch.bfloat16)
    out = placed(torch.zeros_like(x[:, :200]), device, layout)
    assert silu_and_mul(placed(x, device, layout), out=out) is out
    assert_rounded_once(out, exact(x), x.dtype)
    assert filler_is_intact(out)


def test_limit_clamps_the_gate_from_above_and_up_on_both_sides(device):
    x = torch.tensor([[12.0, -12.0], [-12.0, 12.0], [-1000.0, 1.0], [torch.nan, 1.0], [1.0, torch.nan]])
    out = repeated(silu_and_mul, x.to(device), limit=10)
    assert_rounded_once(out[:3], exact(torch.tensor([[10, -10], [-12, 10], [-1000, 1]])), x.dtype)
    assert out[3:].isnan().all()
