"""The op for one bfloat16 token."""

import pytest
import torch

from nibblemoe.ops.row import row_linear
from tests.builders import poisoned, same_bits


def operands(rows, columns):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).bfloat16() for shape in [(1, 1, columns), (rows, columns), (rows,)]]


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (5, 77), (1031, 1000)])
@pytest.mark.parametrize("biased", [False, True])
def test_sums_are_rounded_once_on_any_number_of_threads(rows, columns, biased):
    x, weight, bias = operands(rows, columns)
    bias, before, outputs = bias if biased else None, torch.get_num_threads(), []
    for threads in 1, 3, before:
        torch.set_num_threads(threads)
        with poisoned():
            outputs.append(row_linear(x, weight, bias))
    exact = x.double() @ weight.double().T + (bias if biased else 0)
    torch.testing.assert_close(outputs[0].double(), exact, rtol=2**-8, atol=1e-4)
    assert all(same_bits(out, outputs[0]) for out in outputs)


def test_strides_nan_and_opcheck():
    x, weight, bias = operands(40, 50)
    strided = x.repeat_interleave(2, -1)[..., ::2], weight.T.contiguous().T, bias.repeat_interleave(2)[::2]
    assert same_bits(row_linear(*strided), row_linear(x, weight, bias))
    assert set(torch.library.opcheck(torch.ops.nibblemoe.row_linear.default, strided).values()) == {"SUCCESS"}
    weight[3, 0], weight[4, 0] = torch.nan, torch.inf
    out = row_linear(x, weight, bias).flatten()
    assert (out.isnan().nonzero().tolist(), out.isinf().nonzero().tolist()) == ([[3]], [[4]])


@pytest.mark.parametrize("change", [lambda t: t[..., 1:], lambda t: t.half(), lambda t: torch.stack([t, t])])
@pytest.mark.parametrize("place", range(3))
def test_what_does_not_fit_is_refused(place, change):
    given = operands(4, 8)
    given[place] = change(given[place])
    with pytest.raises(ValueError, match=r"must be bfloat16 \[1, K\], \[N, K\] and \[N\] on the CPU, got"):
        row_linear(*given)
