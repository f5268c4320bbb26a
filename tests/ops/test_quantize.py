"""`ops.quantize_fp4`, whose bits must be those of `nibblemoe.quantize` and of the exporters."""

import pytest
import torch
from safetensors.torch import load_file

import nibblemoe as nm
from nibblemoe import ops
from tests import oracle
from tests.builders import same_bits
from tests.ops.views import placed, repeated
from tests.quantization.test_quantize import TENSORS, random_weights

SCALE_DTYPES = {"nvfp4": torch.float8_e4m3fn, "mxfp4": torch.float8_e8m0fnu}


def assert_same(got, expected):
    for one, other in zip(got, expected, strict=True):
        assert one.shape == other.shape
        assert same_bits(one.cpu().flatten(), other.flatten())


def by_definition(x, format, scale):
    codes, scale_bytes = oracle.encode(x, format, scale)
    return codes, scale_bytes.view(SCALE_DTYPES[format]), torch.as_tensor(scale, dtype=torch.float32)


@pytest.mark.parametrize("case", ["random", "edge"])
@pytest.mark.parametrize(("tool", "format"), [("modelopt", "nvfp4"), ("ct", "mxfp4")])
def test_gives_the_exporters_bits(device, tool, format, case):
    golden = load_file(TENSORS / f"{tool}_{format}.safetensors")
    codes, scales, factor = repeated(ops.quantize_fp4, golden[f"{case}.input"].to(device), format)
    assert torch.equal(codes, golden[f"{case}.packed"])
    assert torch.equal(scales.view(torch.uint8), golden[f"{case}.scale"].view(torch.uint8))
    assert factor == golden.get(f"{case}.global_scale", 1)
    assert_same((codes, scales, factor), by_definition(golden[f"{case}.input"], format, factor))  # checks the oracle


def test_a_given_scale_saturates_as_modelopt_does(device):
    golden = load_file(TENSORS / "modelopt_nvfp4.safetensors")
    scale = golden["clipped.global_scale"]
    for given in scale.item(), scale.to(device):
        got = repeated(ops.quantize_fp4, golden["clipped.input"].to(device), global_scale=given)
        assert_same(got, (golden["clipped.packed"], golden["clipped.scale"], scale.reshape(())))


@pytest.mark.parametrize(
    ("shape", "format", "dtype", "layout"),
    [
        ((1, 80), "nvfp4", torch.bfloat16, "shifted"),
        ((3, 2, 131, 80), "nvfp4", torch.float16, "transposed"),
        ((2, 2100, 2048), "nvfp4", torch.bfloat16, "contiguous"),
        ((300, 2048), "nvfp4", torch.float32, "sliced"),
        ((2, 129, 96), "mxfp4", torch.float32, "contiguous"),
    ],
)
def test_equals_quantize_plain_and_swizzled(device, shape, format, dtype, layout):
    x = random_weights(*shape, dtype=dtype)
    x[..., -1, 3] = 40  # the largest value, where the last program finds it
    q, given = nm.quantize(x, format), placed(x, device, layout)
    assert_same(repeated(ops.quantize_fp4, given, format), (q.codes, q.scales, q.global_scale))
    swizzled = q.codes, oracle.swizzled(q.scales).view(q.scales.dtype), q.global_scale
    assert_same(repeated(ops.quantize_fp4, given, format, swizzled=True), swizzled)


@pytest.mark.parametrize(("format", "scale"), [("nvfp4", "none"), ("nvfp4", 1e-40), ("nvfp4", 3e33), ("mxfp4", "none")])
def test_every_bfloat16_value_in_blocks_of_any_size(device, format, scale):
    """Subnormals, ties, NaN and inf: in order, so that a block's values are near each other, and then shuffled."""
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    nearby = (torch.arange(2**16) + 900 * torch.rand(2**16, generator=torch.Generator().manual_seed(0))).argsort()
    x = torch.stack([values, values[nearby]]).view(-1, 2048)
    got = repeated(ops.quantize_fp4, x.to(device), format, global_scale=scale)
    assert_same(got, by_definition(x, format, 1.0 if scale == "none" else scale))
    assert torch.equal(got[1].float().isnan(), ~x.view(*got[1].shape, -1).isfinite().all(-1))


def test_with_no_global_scale_values_are_codes_times_block_scales(device):
    x = torch.tensor([[0, 0.5, 1, 1.5, 2, 3, 4, 6, -6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5] * 5]) * 4
    got = ops.quantize_fp4(x.bfloat16().to(device), global_scale="none")
    assert got.scales.float().tolist() == [[4.0] * 5]
    assert (nm.Fp4Tensor(*got).dequantize()[0, :16] / 4).tolist() == [
        0,
        0.5,
        1,
        1.5,
        2,
        3,
        4,
        6,
        -6,
        0,
        1,
        1,
        2,
        2,
        4,
        4,
    ]


def test_a_bad_value_or_scale_gives_nan_and_spares_other_matrices(device):
    x = random_weights(5, 4, 80).to(device)
    scales = torch.tensor([0.01, 0, -1, torch.inf, torch.nan], device=device)
    values = nm.Fp4Tensor(*ops.quantize_fp4(x, global_scale=scales)).dequantize()
    assert values[0].isfinite().all()
    assert values[1:].isnan().all()
    x[1, 2, 3], x[2, 0, 0], x[3] = torch.nan, -torch.inf, 0
    values = nm.Fp4Tensor(*ops.quantize_fp4(x)).dequantize()
    assert values[1:3].isnan().all()
    assert torch.equal(values[[0, 3, 4]], nm.quantize(x[[0, 3, 4]]).dequantize())


@pytest.mark.parametrize("margin", [1, 4])
def test_fills_the_callers_buffers_and_nothing_around_them(device, margin):
    x = random_weights(7, 80)
    expected = list(by_definition(x, "nvfp4", x.abs().max().float() / 2688))
    expected[1] = oracle.swizzled(expected[1]).view(torch.float8_e4m3fn)
    buffers = [
        torch.full((each.numel() + 2 * margin,), 0xFF, dtype=torch.uint8, device=device) for each in expected[:2]
    ]
    codes, scales = buffers[0][margin:-margin].view(7, 40), buffers[1][margin:-margin].view(torch.float8_e4m3fn)
    got = ops.quantize_fp4(x.to(device), swizzled=True, codes=codes, scales=scales)
    assert got.codes is codes
    assert got.scales is scales
    assert_same(got, expected)
    assert all((buffer[:margin] == 0xFF).all() and (buffer[-margin:] == 0xFF).all() for buffer in buffers)


@pytest.mark.parametrize("swizzled", [False, True])
def test_no_rows(device, swizzled):
    codes, scales, factor = ops.quantize_fp4(torch.empty(0, 80, device=device), swizzled=swizzled)
    assert (codes.shape, scales.numel(), factor.item()) == ((0, 40), 0, 1)
