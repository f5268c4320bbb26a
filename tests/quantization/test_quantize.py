import importlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import nibblemoe as nm
from nibblemoe.formats.spec import MAGNITUDES
from tests.memory import peak_growth

TENSORS = Path(__file__).parents[1] / "fixtures" / "tensors"
formats = pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])


def random_weights(*shape, seed=0, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(seed)
    row_sizes = torch.exp2(torch.randint(-12, 4, (*shape[:-1], 1), generator=generator))
    return (torch.randn(shape, generator=generator) * row_sizes).to(dtype)


def assert_same_bits(got, expected):
    assert torch.equal(got.codes, expected.codes)
    assert torch.equal(got.scales.view(torch.uint8), expected.scales.view(torch.uint8))
    assert torch.equal(got.global_scale, expected.global_scale)


@pytest.mark.parametrize("case", ["random", "edge"])
@pytest.mark.parametrize(("tool", "format"), [("modelopt", "nvfp4"), ("ct", "mxfp4")])
def test_gives_the_exporters_bits(tool, format, case, device):
    golden = load_file(TENSORS / f"{tool}_{format}.safetensors")
    got = nm.quantize(golden[f"{case}.input"].to(device), format)
    assert got.device.type == device
    scales = golden[f"{case}.scale"].view(got.scales.dtype)
    assert_same_bits(got.to("cpu"), nm.Fp4Tensor(golden[f"{case}.packed"], scales, golden.get(f"{case}.global_scale")))


@pytest.mark.gpu
@formats
def test_cuda_gives_the_bits_of_the_cpu(format):
    w = random_weights(256, 64, 512, dtype=torch.float32)
    w[0] *= 1e-38
    assert_same_bits(nm.quantize(w.cuda(), format).to("cpu"), nm.quantize(w, format))


@formats
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_every_weight_takes_the_nearest_code(format, dtype):
    w = random_weights(3, 40, 96, seed=1, dtype=dtype)
    q = nm.quantize(w, format)
    step = (q.scales.float() * q.global_scale[:, None, None]).repeat_interleave(96 // q.scales.shape[-1], -1)
    best = (w.float().abs()[..., None] - step[..., None] * torch.tensor(MAGNITUDES)).abs().amin(-1)
    assert ((q.dequantize() - w.float()).abs() <= best + 1e-6 * step).all()


@formats
@pytest.mark.parametrize("piece", [32, 96, 500, 2000, 5000])
def test_a_strided_stack_in_pieces_equals_its_matrices_taken_whole(format, piece, monkeypatch):
    w = random_weights(3, 2, 160, 10, seed=piece).permute(1, 0, 3, 2)[:, :, ::2]  # [2, 3, 5, 160]
    expected = [[nm.quantize(matrix.contiguous(), format) for matrix in stack] for stack in w]
    monkeypatch.setattr(importlib.import_module("nibblemoe.quantization.weights"), "_CPU_PIECE", piece)
    got = nm.quantize(w, format)
    for i, j in torch.cartesian_prod(torch.arange(2), torch.arange(3)).tolist():
        assert_same_bits(got[i][j], expected[i][j])


@formats
def test_an_all_zero_matrix_gives_zeros(format):
    w = random_weights(2, 4, 32)
    w[0] = 0
    values = nm.quantize(w, format).dequantize()
    assert torch.equal(values[0], torch.zeros(4, 32))
    assert torch.equal(values[1], nm.quantize(w[1], format).dequantize())


@formats
@pytest.mark.parametrize("size", [1e-45, 1e-41, 1e-38, torch.finfo(torch.bfloat16).max, torch.finfo(torch.float32).max])
def test_extreme_weights_stay_finite(format, size):
    w = torch.linspace(-1, 1, 64).view(2, 32) * size
    error = (nm.quantize(w, format).dequantize().double() - w.double()).abs().max()
    assert error <= max(0.26 * size, 2.0**-128)


@formats
@pytest.mark.parametrize("shape", [(0, 4, 32), (2, 0, 32), (2, 4, 0)])
def test_empty_input(format, shape):
    assert nm.quantize(torch.zeros(shape), format).dequantize().shape == shape


def test_meta_input_gives_a_meta_tensor():
    q = nm.quantize(torch.empty(2, 4, 32, device="meta"))
    assert (q.shape, q.device.type) == ((2, 4, 32), "meta")


def test_a_parameter_is_left_intact_and_no_graph_is_kept():
    w = torch.nn.Parameter(random_weights(4, 32, dtype=torch.float32))
    before = w.detach().clone()
    assert not nm.quantize(w).global_scale.requires_grad
    assert torch.equal(w, before)


@formats
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e300])
def test_input_that_is_not_finite_is_an_error(format, value):
    w = random_weights(3, 4, 32, dtype=torch.float64)
    w[2, 1, 7] = value
    with pytest.raises(ValueError, match=r"matrix \(2,\) holds NaN or inf"):
        nm.quantize(w, format)
    with pytest.raises(ValueError, match="it holds NaN or inf"):
        nm.quantize(w[2], format)


@pytest.mark.parametrize(
    ("w", "format", "error", "message"),
    [
        (torch.ones(4, 40), "nvfp4", ValueError, r"multiple of 16 for nvfp4, got \(4, 40\)"),
        (torch.ones(4, 48), "mxfp4", ValueError, r"multiple of 32 for mxfp4, got \(4, 48\)"),
        (torch.ones(32), "nvfp4", ValueError, r"\[\.\.\., N, K\]"),
        (torch.ones(4, 32), "int4", ValueError, "nvfp4, mxfp4, got 'int4'"),
        (torch.ones(4, 32, dtype=torch.uint8), "nvfp4", TypeError, "got torch.uint8"),
        ([[1.0] * 32], "nvfp4", TypeError, "got list"),
    ],
)
def test_bad_arguments(w, format, error, message):
    with pytest.raises(error, match=message):
        nm.quantize(w, format)


def test_scratch_memory_is_bounded():
    """A float32 copy of this matrix would take 128 MiB, and a contiguous copy of the stack 64 MiB."""
    setup = "w = torch.ones(4096, 8192, dtype=torch.bfloat16); nibblemoe.quantize(w[:64])"
    statement = "nibblemoe.quantize(w); nibblemoe.quantize(w.view(2, 2, 1024, 8192).transpose(0, 1), 'mxfp4')"
    assert peak_growth(setup, statement) < (18 + 30) * 2**20  # the result is 18 MiB
