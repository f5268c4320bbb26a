import copy
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import nibblemoe as nm
from nibblemoe.formats.spec import join_nibbles, split_nibbles
from nibblemoe.formats.tensor import scale_fault

TENSORS = Path(__file__).parents[1] / "fixtures" / "tensors"
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
EVERY_CODE = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], dtype=torch.uint8)
EVERY_VALUE = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]


def zeros(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=torch.uint8).view(dtype)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("tool", ["modelopt", "ct", "torchao"])
def test_dequantize_matches_every_tool(tool, format):
    golden = load_file(TENSORS / f"{tool}_{format}.safetensors")
    cases = [key.removesuffix(".packed") for key in golden if key.endswith(".packed")]
    assert len(cases) >= 3
    for case in cases:
        scales = golden[f"{case}.scale"].view(E4M3 if format == "nvfp4" else E8M0)
        global_scale = golden.get(f"{case}.global_scale")
        inverted = tool == "ct" and format == "nvfp4"
        q = nm.Fp4Tensor(golden[f"{case}.packed"], scales, 1 / global_scale if inverted else global_scale)
        # Multiplying by a reciprocal rounds once more than dividing, and the product with the code rounds again.
        rtol = 2.0**-22 if inverted else 0
        torch.testing.assert_close(q.dequantize(), golden[f"{case}.dequant"], rtol=rtol, atol=0, equal_nan=True)


def test_every_code_under_every_e4m3_byte(device):
    scales = torch.arange(0x7F, dtype=torch.uint8)[:, None].view(E4M3)
    got = nm.Fp4Tensor(EVERY_CODE.repeat(0x7F, 1), scales).to(device).dequantize()
    sizes = [(byte & 7) * 2.0**-9 if byte < 8 else (8 + (byte & 7)) * 2.0 ** ((byte >> 3) - 10) for byte in range(0x7F)]
    assert got.tolist() == [[value * size for value in EVERY_VALUE] for size in sizes]


def test_every_code_under_every_e8m0_byte_with_finite_weights(device):
    scales = torch.arange(253, dtype=torch.uint8)[:, None].view(E8M0)
    got = nm.Fp4Tensor(EVERY_CODE.repeat(253, 2), scales).to(device).dequantize()
    assert got.tolist() == [[value * 2.0 ** (byte - 127) for value in 2 * EVERY_VALUE] for byte in range(253)]


def test_nibbles_round_trip():
    every_byte = torch.arange(256, dtype=torch.uint8)
    assert split_nibbles(every_byte)[2 * 0x21 :][:2].tolist() == [1, 2]
    assert torch.equal(join_nibbles(split_nibbles(every_byte)), every_byte)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float4_e2m1fn_x2])
def test_other_views_of_the_codes_are_accepted(dtype):
    q = nm.Fp4Tensor(EVERY_CODE[None].view(dtype), torch.ones(1, 1).to(E4M3))
    assert q.codes.dtype == torch.uint8
    assert q.dequantize().tolist() == [EVERY_VALUE]


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("index", [1, -1, slice(1, 3), torch.tensor([2, 0, 2])])
def test_indexing_commutes_with_dequantize(format, index):
    q = nm.quantize(torch.randn(3, 4, 64, generator=torch.Generator().manual_seed(0)), format)
    assert (q.format, q.shape) == (format, (3, 4, 64))
    assert torch.equal(q[index].dequantize(), q.dequantize()[index])


def test_rows_and_columns_cannot_be_indexed():
    q = nm.quantize(torch.ones(2, 4, 32))
    with pytest.raises(IndexError, match="first axis"):
        q[0, 1]
    with pytest.raises(IndexError, match="first axis"):
        q[0][1]


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_copies_and_pickles(format):
    q = nm.quantize(torch.arange(128.0).view(2, 2, 32), format)
    assert torch.equal(copy.deepcopy(q).dequantize(), q.dequantize())
    assert torch.equal(pickle.loads(pickle.dumps(q)).dequantize(), q.dequantize())


def test_one_global_scale_serves_a_stack():
    assert nm.Fp4Tensor(zeros(3, 4, 8), zeros(3, 4, 1, dtype=E4M3), 0.25).global_scale.tolist() == [0.25] * 3


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((zeros(4, 20), zeros(4, 2, dtype=E4M3)), ValueError, "multiple of the block size 16, got K=40"),
        ((zeros(4, 32), zeros(4, 3, dtype=E4M3)), ValueError, r"must be \(4, 4\).* got \(4, 3\)"),
        ((zeros(8), zeros(1, dtype=E4M3)), ValueError, r"got \(8,\)"),
        ((zeros(3, 4, 8), zeros(3, 4, 1, dtype=E4M3), torch.ones(2)), ValueError, r"must be \(3,\).* got \(2,\)"),
        ((zeros(4, 8), zeros(4, 1, dtype=E4M3).to("meta")), ValueError, "scales are on meta and codes on cpu"),
        ((zeros(4, 16), zeros(4, 1)), TypeError, "got torch.uint8"),
        ((torch.zeros(4, 8), zeros(4, 1, dtype=E4M3)), TypeError, "got torch.float32"),
        ((None, zeros(4, 1, dtype=E4M3)), TypeError, "got NoneType"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        nm.Fp4Tensor(*arguments)


@pytest.mark.parametrize(("dtype", "width", "nan_bytes"), [(E4M3, 8, [0x7F, 0xFF]), (E8M0, 16, [0xFF])])
def test_scale_fault_finds_exactly_the_nan_bytes(dtype, width, nan_bytes):
    def fault(byte, global_scale=1.0):
        return scale_fault(nm.Fp4Tensor(zeros(1, width), (zeros(1, 1) + byte).view(dtype), global_scale))

    assert [byte for byte in range(256) if fault(byte)] == nan_bytes
    assert fault(1, torch.inf) == ("global_scale", "the global scale is inf")
