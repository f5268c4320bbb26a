import pytest
import torch

import nibblemoe as nm
from nibblemoe.formats.rounding import nearest_codes, nearest_values
from nibblemoe.formats.spec import FORMATS, MAGNITUDES
from nibblemoe.quantization import search_cpu
from nibblemoe.quantization.gptq import gptq, least_loss
from nibblemoe.quantization.hessian import ACTIVATIONS, INPUTS, Moments

formats = pytest.mark.parametrize("format", FORMATS)
GRID = torch.tensor([*MAGNITUDES, *(-size for size in MAGNITUDES)])


def correlated(tokens, columns):
    spectrum = torch.arange(1, columns + 1) ** -1.0
    return torch.randn(tokens, columns) * spectrum @ torch.randn(columns, columns) * torch.randn(columns).mul(0.5).exp()


def hessian_of(rows, shrinkage=INPUTS):
    moments = Moments(1, rows.shape[1], rows.device)
    moments.add(0, rows, torch.ones_like(rows[:, :1]))
    return moments.hessian(shrinkage)


def rounded(w, hessian, format):
    return gptq(w, hessian, w.abs().amax((1, 2)), FORMATS[format])


def textbook(w, hessian, format):
    """In float64, a column at a time, with the inverse's Cholesky factor, and every block rounded under each scale."""
    block, sizes, nvfp4 = FORMATS[format].block, hessian.diagonal(), format == "nvfp4"
    blocks = sorted(torch.arange(len(sizes)).split(block), key=lambda columns: -sizes[columns].sum())
    order = torch.cat([columns[sizes[columns].argsort(descending=True)] for columns in blocks])
    upper = torch.linalg.cholesky(hessian.double()[order][:, order].inverse(), upper=True)
    unit, w = w.abs().max().double() / (6 * 448) if nvfp4 else 1, w.double()[:, order]
    for start in range(0, len(sizes), block):
        largest, trials = w[:, start : start + block].abs().amax(1), []
        if nvfp4:
            plain = (largest / 6 / unit).to(torch.float8_e4m3fn).view(torch.uint8)
            scales = [(plain + step - 2).clamp(max=126).view(torch.float8_e4m3fn).double() * unit for step in range(10)]
        else:
            scales = [2 ** ((largest / 1.75).log2().floor() - 1 + step) for step in (-1, 0, 1)]
        for scale in scales:
            trial, loss = w.clone(), 0
            for k in range(start, start + block):
                value = GRID[(trial[:, k, None] / scale[:, None] - GRID).abs().argmin(1)] * scale
                error = (trial[:, k] - value) / upper[k, k]
                trial, loss = trial - error[:, None] * upper[k], loss + error.square()
            trials.append((trial, loss))
        results, losses = map(torch.stack, zip(*trials, strict=True))
        w = results[losses.argmin(0), torch.arange(len(w))]
    return w[:, order.argsort()].float()


@formats
def test_it_is_the_textbooks_gptq_with_the_best_scale_for_each_block(format, device):
    torch.manual_seed(0)
    w, hessians = torch.randn(2, 24, 160), torch.cat([hessian_of(correlated(2000, 160)) for _ in range(2)])
    ours = rounded(w.to(device), hessians.to(device), format)
    theirs = torch.stack([textbook(*each, format) for each in zip(w, hessians, strict=True)])
    # A near-tie may fall either way in float32, and changes the rest of its row.
    assert torch.isclose(ours.dequantize().cpu(), theirs, atol=1e-5).all(2).sum() >= 46
    assert torch.equal(ours.global_scale.cpu(), nm.quantize(w, format).global_scale)
    assert torch.equal(ours.codes, rounded(w.to(device), hessians.to(device), format).codes)


@pytest.mark.parametrize("block", [16, 32])
def test_the_compiled_loop_chooses_as_pytorch_does(block):
    torch.manual_seed(0)
    feedback = (0.2 * torch.randn(3, block, block)).tril(-1) + torch.eye(block)
    arguments = torch.randn(3, block, 37), feedback, torch.rand(3, block) + 0.1, torch.rand(5, 3, 37) + 0.3
    torch.testing.assert_close(search_cpu.least_loss(*arguments), least_loss(*arguments), rtol=0, atol=0)


def test_nearest_values_are_those_of_the_nearest_codes():
    ties = torch.arange(-32, 33) / 4
    values = torch.cat([ties, ties.nextafter(ties + 1), ties.nextafter(ties - 1), torch.tensor([1e30, -1e30])])
    assert torch.equal(nearest_values(values), GRID[nearest_codes(values).long()])


@formats
@pytest.mark.parametrize("seed", range(3))
def test_it_beats_the_search_on_other_inputs_of_the_same_kind(seed, format):
    torch.manual_seed(seed)
    w, (sample, other) = torch.randn(1, 64, 96), correlated(4000, 96).chunk(2)
    ours, searched = rounded(w, hessian_of(sample), format), nm.quantize(w, format, method="search")
    assert (other @ (ours.dequantize() - w).mT).norm() < 0.8 * (other @ (searched.dequantize() - w).mT).norm()


SINGULAR = {
    "no token": lambda: torch.empty(0, 64),
    "zeros": lambda: torch.zeros(600, 64),
    "one token": lambda: torch.randn(1, 64),
    "one token repeated": lambda: torch.randn(1, 64).repeat(5000, 1),
    "dead columns": lambda: torch.randn(600, 64) * (torch.arange(64) < 2),
    "tiny": lambda: 1e-25 * torch.randn(600, 64),
}


@formats
@pytest.mark.parametrize("shrinkage", [INPUTS, ACTIVATIONS])
@pytest.mark.parametrize("sample", SINGULAR)
def test_a_singular_sample_leaves_the_weights_near_the_originals(sample, shrinkage, format):
    torch.manual_seed(0)
    w = torch.randn(1, 64, 64)
    error = (rounded(w, hessian_of(SINGULAR[sample](), shrinkage), format).dequantize() - w).norm()
    assert error < 1.5 * (nm.quantize(w, format).dequantize() - w).norm()


@formats
@pytest.mark.parametrize("size", [1e4, 1e7])
def test_an_attention_sink_comes_out_nearly_exact_and_costs_the_other_tokens_little(size, format):
    torch.manual_seed(0)
    w, sink, (sample, others) = torch.randn(1, 64, 256), torch.randn(256), torch.randn(2, 2048, 256)
    sink[::40] = size * 0.4 ** torch.arange(7)
    sample[::512] = sink
    ours, searched = (
        each.dequantize()[0] - w[0]
        for each in (rounded(w, hessian_of(sample, ACTIVATIONS), format), nm.quantize(w, format, method="search"))
    )
    assert (ours @ sink).norm() < 0.2 * (searched @ sink).norm()
    assert (ours @ others.T).norm() < 1.15 * (searched @ others.T).norm()


@formats
def test_zero_weights_stay_zero(format):
    torch.manual_seed(0)
    w = torch.randn(2, 8, 64)
    w[0] = w[1, 3] = 0
    values = rounded(w, hessian_of(correlated(600, 64)).repeat(2, 1, 1), format).dequantize()
    assert not values[0].any()
    assert not values[1, 3].any()


def test_moments_are_weighted_and_drawn_to_the_prior_by_their_effective_number_of_tokens():
    torch.manual_seed(0)
    rows, weights, prior = torch.randn(512, 300), torch.tensor([0.0, 0.3]).repeat(256)[:, None], torch.eye(300)[None]
    moments = Moments(2, 300, rows.device)
    for part in zip(rows.split(200), weights.split(200), strict=True):
        moments.add(1, *part)
    own = rows[1::2].T @ rows[1::2] / 256
    torch.testing.assert_close(moments.mean(prior), torch.cat([prior, (prior + own) / 2]))
