import importlib

import pytest
import torch

import nibblemoe as nm
from nibblemoe.formats.spec import FORMATS, MAGNITUDES
from nibblemoe.quantization import search, search_cpu
from tests.memory import peak_growth
from tests.quantization.test_quantize import assert_same_bits, formats, random_weights


def block_errors(w, q):
    return (q.dequantize().double() - w.double()).square().unflatten(-1, (q.scales.shape[-1], -1)).sum(-1)


def with_outliers(*shape, seed=0):
    """Heavy tails, rows of very different sizes, and blocks of zeros."""
    w = random_weights(*shape, seed=seed, dtype=torch.float32)
    w = w * torch.randn(shape, generator=torch.Generator().manual_seed(seed + 1)).exp()
    w[..., 1, :32] = 0
    return w


@formats
def test_no_other_scale_is_better(format):
    w = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    spec, q = FORMATS[format], nm.quantize(w, format, method="search")
    every = torch.arange(127 if format == "nvfp4" else 253, dtype=torch.uint8).view(spec.scale_dtype).double()
    sizes = w.double().abs().unflatten(-1, (-1, spec.block))[..., None]
    errors = [(sizes - unit * torch.tensor(MAGNITUDES)).square().amin(-1).sum(-1) for unit in every * q.global_scale]
    assert block_errors(w, q).sum() <= 1.0002 * torch.stack(errors).amin(0).sum()


def test_a_quarter_of_nvfp4s_error_goes():
    w = torch.randn(256, 512, generator=torch.Generator().manual_seed(0)).bfloat16()
    plain, searched = (block_errors(w, nm.quantize(w, method=method)).sum() for method in ("nearest", "search"))
    assert searched < 0.75 * plain


@formats
@pytest.mark.parametrize("seed", range(4))
def test_no_block_is_worse_than_with_plain_rounding(format, seed, device):
    w = with_outliers(2, 48, 256, seed=seed).to(device)
    plain, searched = nm.quantize(w, format), nm.quantize(w, format, method="search")
    assert torch.equal(searched.global_scale, plain.global_scale)
    assert (block_errors(w, searched) <= (1 + 1e-5) * block_errors(w, plain)).all()
    assert block_errors(w, searched).sum() < block_errors(w, plain).sum()


def test_a_column_with_an_outlier_is_served_first():
    w = torch.randn(2048, 256, generator=torch.Generator().manual_seed(0))
    before = (nm.quantize(w, method="search").dequantize() - w)[1:, 77].square().sum()
    w[0, 77] = 12
    after = (nm.quantize(w, method="search").dequantize() - w)[1:, 77].square().sum()
    assert after < 0.6 * before


def test_few_columns_count_for_more_however_many_hold_outliers():
    peaks = torch.arange(256.0)
    assert (search.column_importance(peaks) > 1).nonzero().flatten().tolist() == [252, 253, 254, 255]
    assert (search.column_importance(peaks / 32) == 1).all()


@formats
def test_weights_on_the_grid_stay_exact(format):
    w = nm.quantize(random_weights(16, 128), format).dequantize()
    torch.testing.assert_close(nm.quantize(w, format, method="search").dequantize(), w, rtol=1e-6, atol=0)


@formats
def test_the_compiled_loop_chooses_as_pytorch_does(format, monkeypatch):
    w = with_outliers(3, 128, 256)
    w[0] *= 1e-40
    compiled = nm.quantize(w, format, method="search")
    monkeypatch.setattr(search_cpu, "least_error", search.least_error)
    assert_same_bits(compiled, nm.quantize(w, format, method="search"))


@pytest.mark.gpu
@formats
def test_cuda_gives_the_bits_of_the_cpu(format):
    w = with_outliers(40, 256, 512)
    w[0] *= 1e-38
    assert_same_bits(nm.quantize(w.cuda(), format, method="search").to("cpu"), nm.quantize(w, format, method="search"))


@formats
@pytest.mark.parametrize("piece", [96, 500, 5000])
def test_a_strided_stack_in_pieces_equals_its_matrices_taken_whole(format, piece, monkeypatch):
    w = with_outliers(3, 2, 6, 256, seed=piece).transpose(0, 1)
    w[..., 0, 200] = 100 * w[..., 0, :].abs().amax(-1)
    expected = [[nm.quantize(matrix.contiguous(), format, method="search") for matrix in stack] for stack in w]
    monkeypatch.setattr(importlib.import_module("nibblemoe.quantization.weights"), "_CPU_PIECE", piece)
    got = nm.quantize(w, format, method="search")
    for i, j in torch.cartesian_prod(torch.arange(2), torch.arange(3)).tolist():
        assert_same_bits(got[i][j], expected[i][j])


@formats
@pytest.mark.parametrize("size", [0, 1e-45, 1e-41, 1e-38, 1e-25, 1e25, torch.finfo(torch.float32).max])
def test_extreme_weights_stay_finite(format, size):
    w = torch.linspace(-1, 1, 128).view(2, 64) * size
    error = (nm.quantize(w, format, method="search").dequantize().double() - w.double()).abs().max()
    assert error <= max(0.26 * size, 2.0**-128)


@formats
@pytest.mark.parametrize("shape", [(0, 4, 64), (2, 0, 64), (2, 4, 0)])
def test_empty_input(format, shape):
    assert nm.quantize(torch.zeros(shape), format, method="search").dequantize().shape == shape


def test_meta_input_gives_a_meta_tensor():
    assert nm.quantize(torch.empty(2, 4, 64, device="meta"), method="search").device.type == "meta"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_parameter_is_left_intact(dtype):
    w = torch.nn.Parameter(random_weights(1, 16, dtype=dtype))
    before = w.detach().clone()
    nm.quantize(w, method="search")
    assert torch.equal(w, before)


def test_an_unknown_method_is_an_error():
    with pytest.raises(ValueError, match="method must be one of nearest, search, got 'best'"):
        nm.quantize(torch.ones(4, 32), method="best")


def test_scratch_memory_is_bounded():
    setup = "w = torch.ones(2048, 8192, dtype=torch.bfloat16); nibblemoe.quantize(w[:64], method='search')"
    assert peak_growth(setup, "nibblemoe.quantize(w, method='search')") < (9 + 20) * 2**20  # the result is 9 MiB
