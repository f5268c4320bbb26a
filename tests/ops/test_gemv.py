"""The GEMV on canonical codes and swizzled scales, against float64 products of `Fp4Tensor.dequantize`."""

import pytest
import torch

from nibblemoe import Fp4Tensor, ops
from nibblemoe.measure.error import worst_row_error
from tests import oracle
from tests.builders import fp4, same_bits
from tests.ops.views import filler_is_intact, placed, randn, repeated


def random_fp4(*shape, seed=0):
    """Scales over 17 binades, of both signs, so that the order of a sum shows in its bits."""
    generator = torch.Generator().manual_seed(seed)
    scales = torch.randint(0x7F, (*shape[:-1], shape[-1] // 16), generator=generator)
    scales |= torch.randint(2, scales.shape, generator=generator) << 7
    return fp4(torch.randint(16, shape, generator=generator, dtype=torch.uint8), scales)


def stored(weight, device):
    """Codes, and swizzled scales whose padding is NaN."""
    return weight.codes.to(device), oracle.swizzled(weight.scales, padding=0x7F).to(device)


def operand(kind, tokens, columns, device):
    """x's values, x, and its keywords."""
    if kind == "fp4":
        rounded = random_fp4(tokens, columns, seed=1)
        codes, scales = stored(rounded, device)
        return rounded.dequantize(), codes, {"x_scales": scales}
    x = randn(tokens, columns, dtype=kind)
    return x, placed(x, device, "shifted"), {}


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16, "fp4"])
@pytest.mark.parametrize(("tokens", "rows", "columns"), [(1, 1, 16), (2, 67, 80), (7, 128, 512), (131, 136, 2064)])
def test_single_and_grouped_in_float32(device, kind, tokens, rows, columns):
    weight, alpha = random_fp4(3, rows, columns), torch.tensor([0.5, -3e-3, 7.0])
    values, x, keywords = operand(kind, tokens, columns, device)
    exact = (values.double() @ weight.dequantize().double().mT) * alpha[:, None, None]
    codes, scales = stored(weight, device)
    out = placed(torch.zeros(tokens, rows), device, "shifted")
    assert ops.fp4_gemv(x, codes[1], scales[1], -3e-3, out=out, **keywords) is out
    assert worst_row_error(out.cpu(), exact[1]) < 2e-5
    assert filler_is_intact(out)

    ids = torch.randint(-1, 4, (tokens, 4), generator=torch.Generator().manual_seed(0))
    ids[0, :2] = torch.tensor([2**32 + 1, 2])
    expected = exact[ids.clamp(0, 2), torch.arange(tokens)[:, None]] * ((ids >= 0) & (ids < 3))[..., None]
    out = torch.full(expected.shape, torch.nan, device=device)
    ops.grouped_fp4_gemv(x, codes, scales, alpha.to(device), ids.to(device), out=out, **keywords)
    assert worst_row_error(out.cpu(), expected) < 2e-5


@pytest.mark.parametrize("kind", [torch.bfloat16, "fp4"])
@pytest.mark.parametrize("columns", [2048, 7168])
def test_a_result_is_rounded_once_and_has_the_same_bits_in_any_call(device, kind, columns):
    codes, scales = stored(random_fp4(4, 200, columns), device)
    _, x, keywords = operand(kind, 9, columns, device)
    ids = torch.arange(9 * 5, dtype=torch.int32, device=device).view(9, 5) % 4

    def product(chosen):
        out = torch.empty(*chosen.shape, 200, device=device)
        return ops.grouped_fp4_gemv(x, codes, scales, 0.3, chosen, out=out, **keywords).cpu()

    whole = product(ids)
    assert same_bits(repeated(ops.grouped_fp4_gemv, x, codes, scales, 0.3, ids, **keywords), whole.bfloat16())
    assert same_bits(torch.cat([product(column) for column in ids.split(1, 1)], 1), whole)
    assert same_bits(
        repeated(ops.fp4_gemv, x, codes[2], scales[2], 0.3, **keywords), product(ids * 0 + 2)[:, 0].bfloat16()
    )


def test_every_code_under_every_scale_byte_is_exact_and_nan_stays_nan(device):
    weight = fp4(torch.arange(16).expand(256, 16), torch.arange(256)[:, None])
    x = torch.eye(16, dtype=torch.bfloat16, device=device)
    out = ops.fp4_gemv(x, *stored(weight, device), out=torch.empty(16, 256, device=device))
    torch.testing.assert_close(out.T.cpu(), weight.dequantize(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("gap", [1, 4, 16])
def test_experts_may_lie_apart(device, gap):
    weight, x = random_fp4(3, 67, 512), randn(3, 512, dtype=torch.bfloat16).to(device)
    codes, scales = stored(weight, device)
    apart = [torch.nn.functional.pad(each.flatten(1), (gap, 0), value=0xFF)[:, gap:] for each in (codes, scales)]
    ids = torch.tensor([[2], [0], [1]], dtype=torch.int32, device=device)
    got = ops.grouped_fp4_gemv(x, apart[0].view(codes.shape), apart[1].view(torch.float8_e4m3fn), 1.0, ids)
    assert same_bits(got, ops.grouped_fp4_gemv(x, codes, scales, 1.0, ids))


def test_quantised_operands_give_the_product_of_their_sources(device):
    x, w = randn(4, 2048, dtype=torch.bfloat16).to(device), (randn(96, 2048) / 50).bfloat16().to(device)
    a, b = ops.quantize_fp4(x, swizzled=True), ops.quantize_fp4(w, swizzled=True)
    out = ops.fp4_gemv(a.codes, b.codes, b.scales, a.global_scale * b.global_scale, x_scales=a.scales)
    rounded = [Fp4Tensor(*ops.quantize_fp4(each)).dequantize() for each in (x, w)]
    assert worst_row_error(out, rounded[0] @ rounded[1].T) < 4e-3
    assert worst_row_error(out, x.float() @ w.float().T) < 0.2
    assert ops.fp4_gemv(x[:0], b.codes, b.scales).shape == (0, 96)
