"""The GEMVs of a decoding step, at the widths of published models, against float64."""

import pytest
import torch

pytest.importorskip("triton")

import nibblemoe as nm
from nibblemoe.formats.activation import Activation
from nibblemoe.formats.fp8 import Fp8Matrix
from nibblemoe.integrations.transformers.linears import Fp8Linear
from nibblemoe.kernels.block import Dense, Fp4Dense, Input, Norm
from nibblemoe.kernels.gpu.decode import fp4_gemv, gemv
from nibblemoe.kernels.gpu.runtime.launch import launcher
from nibblemoe.kernels.tuning import override
from nibblemoe.kernels.tuning.decode import RowTile
from tests.builders import poisoned

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def normal(*shape, dtype=torch.float32):
    return torch.randn(*shape, device="cuda").to(dtype)


def fp8(rows, columns, block):
    """With every finite code."""
    codes = torch.randint(256, (rows, columns), dtype=torch.uint8, device="cuda")
    codes[codes & 127 == 127] = 1
    scales = (1 + torch.rand(-(-rows // block[0]), -(-columns // block[1]), device="cuda")) / 9999
    return Fp8Matrix(codes.view(torch.float8_e4m3fn), scales, block)


def one_of_each(columns, dtype):
    """Layers, each with its weights' values."""
    narrow, wide = normal(70, columns, dtype=dtype), normal(33, columns)
    layers = [(Dense(narrow, None, normal(70, dtype=dtype)), narrow), (Dense(wide), wide)]
    for matrix in fp8(200, columns, (128, 128)), fp8(1, columns, (1, columns)):
        layers.append((Dense(matrix.codes.view(torch.uint8), matrix.scales, None, matrix.block), matrix.dequantize()))
    return layers


def assert_products(x, pairs, bound):
    """For each output, against the size of its terms."""
    for out, weights, bias in pairs:
        right = x.double() @ weights.double().T + (0 if bias is None else bias.double())
        assert ((out - right).abs() <= bound * (x.double().square() @ weights.double().square().T).sqrt()).all()


def multiply(given, layers, residual=None, finished=None):
    device = launcher(given.x.get_device())
    outs = [torch.full((len(given.x), len(values)), torch.nan, device="cuda") for _, values in layers]
    pairs = [(layer, out) for (layer, _), out in zip(layers, outs, strict=True)]
    device.run([gemv.multiply(device.gpu, given, residual, finished, pairs)])
    return [(out, values, layer.bias) for (layer, values), out in zip(layers, outs, strict=True)]


@pytest.mark.parametrize(
    ("tokens", "columns", "dtype"),
    [(1, 48, torch.float16), (5, 2880, torch.bfloat16), (16, 2048, torch.float16), (9, 5120, torch.bfloat16)],
)
def test_products_are_exact(tokens, columns, dtype):
    x = normal(tokens, columns, dtype=dtype)
    assert_products(x, multiply(Input(x), one_of_each(columns, dtype)), 1e-4)


@pytest.mark.parametrize(
    ("columns", "tile"),
    [(2048, None), (2880, RowTile(8, 2, 2, 16)), (7168, RowTile(16, 2, 1)), (4096, RowTile(4, 3, 4))],
)
def test_one_token_is_summed_and_normed_on_the_way(columns, tile):
    x, delta, shared, gain = normal(4, 1, columns, dtype=torch.bfloat16)
    gate, (residual, finished) = normal(1, 1, dtype=x.dtype), x.new_full((2, 1, columns), torch.nan)
    given = Input(x, delta, shared, gate, 0.5, Norm(gain, 0.3, 1.0))
    with override(rows=tile):
        assert_products(finished, multiply(given, one_of_each(columns, x.dtype), residual, finished), 1e-4)
    total = x.double() + 0.5 * (delta.double() + gate.double().sigmoid() * shared.double())
    normed = residual.double() * (residual.double().square().mean() + 0.3).rsqrt() * (1 + gain.double())
    for got, right in (residual, total), (finished, normed):
        torch.testing.assert_close(got.double(), right, rtol=2**-8, atol=1e-5)


def test_one_token_is_activated_on_the_way():
    gate, up = normal(2, 1, 1536, dtype=torch.bfloat16)
    given, finished = Input(gate, up, activation=Activation("silu", None, None).curve), torch.empty_like(up)
    assert_products(finished, multiply(given, one_of_each(1536, up.dtype), None, finished), 1e-4)
    right = torch.nn.functional.silu(gate.double()) * up.double()
    torch.testing.assert_close(finished.double(), right, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize(("tokens", "format", "biased"), [(1, "nvfp4", False), (11, "mxfp4", True)])
def test_fp4_matrices_share_a_launch(tokens, format, biased):
    x, device = normal(tokens, 2880, dtype=torch.bfloat16), launcher(torch.cuda.current_device())
    weights = [nm.quantize(normal(rows, 2880) * rows, format) for rows in (512, 96, 16, 160)]
    biases = [normal(each.shape[0]) if biased else None for each in weights]
    outs = [torch.full((tokens, each.shape[0]), torch.nan, device="cuda") for each in weights]
    stored = [Fp4Dense(layer._spec, layer._store.packed) for layer in map(nm.Fp4Linear, weights, biases)]
    device.run([fp4_gemv.multiply(device.gpu, x, list(zip(stored, outs, strict=True)))])
    assert_products(x, zip(outs, (each.dequantize() for each in weights), biases, strict=True), 1e-4)


@pytest.mark.parametrize("block", [(128, 128), (1, 32), (300, 416)])
def test_an_fp8_layer_for_any_number_of_tokens(block):
    matrix, bias = fp8(300, 416, block), normal(300, dtype=torch.bfloat16) / 99
    layer = Fp8Linear(matrix, bias, torch.bfloat16, None)
    for tokens in 0, 1, 17:
        x = normal(1, tokens, 416, dtype=torch.bfloat16)
        with poisoned():
            assert_products(x, [(layer(x), matrix.dequantize(), bias)], 0.03)
