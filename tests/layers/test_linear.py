"""Fp4Linear and Fp4GroupedLinear."""

import copy
import pickle

import pytest
import torch

import nibblemoe as nm
from nibblemoe.kernels.tuning import fp4 as rules
from nibblemoe.kernels.tuning import linear, plans
from nibblemoe.kernels.tuning.device import GPUS
from nibblemoe.measure.error import worst_row_error
from tests.builders import fp4, same_bits
from tests.ops.views import placed, randn, repeated
from tools.tiles import linear_gemvs

# One rounding of the result, which costs 0.0017 in bfloat16 on average.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 4e-3, torch.float16: 5e-4}


def parts(groups, rows, columns, format="nvfp4"):
    sizes = torch.arange(1, groups + 1)[:, None, None] / columns**0.5
    return nm.quantize(randn(groups, rows, columns) * sizes, format), randn(groups, rows)


def exact(x, weight, bias, precision):
    """Float64, from `quantize` and `dequantize` alone."""
    rows = nm.quantize(x[..., None, :], weight.format).dequantize()[..., 0, :] if precision == "w4a4" else x
    return torch.einsum("...gk,gnk->...gn", rows.double(), weight.dequantize().double()) + bias


def check_grouped(device, sizes, tokens, dtype=torch.bfloat16, precision="w4a16", layout="contiguous"):
    weight, bias = parts(*sizes)
    layer = nm.Fp4GroupedLinear(weight.to(device), bias, precision=precision)
    for count in tokens:
        x = randn(count, weight.shape[0], weight.shape[2], dtype=dtype)
        out, expected = repeated(layer, placed(x, device, layout)), exact(x, weight, bias, precision)
        assert out.dtype == dtype
        assert worst_row_error(out, expected) < TOLERANCES[dtype], f"{count} tokens"
        assert worst_row_error(nm.reference.fp4_grouped_linear(x, weight, bias, precision=precision), expected) < 1e-5


@pytest.mark.parametrize("precision", ["w4a16", "w4a4"])
@pytest.mark.parametrize(
    ("sizes", "dtype", "layout"),
    [((3, 100, 80), torch.bfloat16, "shifted"), ((1, 320, 1120, "mxfp4"), torch.float16, "sliced")],
)
def test_ragged_sizes_from_no_tokens_to_many(target, precision, sizes, dtype, layout):
    check_grouped(target, sizes, (0, 1, 9, 37, 2001), dtype, precision, layout)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["w4a16", "w4a4"])
def test_deepseeks_output_projection(precision):
    generator = torch.Generator("cuda").manual_seed(0)
    weight = nm.Fp4Tensor(*nm.ops.quantize_fp4(torch.randn(8, 1536, 8192, generator=generator, device="cuda") / 90))
    layer = nm.Fp4GroupedLinear(weight, precision=precision)
    for tokens in 4, 300:
        x = torch.randn(tokens, 8, 8192, generator=generator, device="cuda").bfloat16()
        assert worst_row_error(repeated(layer, x), exact(x, weight, 0, precision).cpu()) < TOLERANCES[x.dtype]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "chosen",
    [
        *linear_gemvs(),
        *(plans.Tiled(rules.mma(width, wide, GPUS[86]), width) for width, wide in ((32, True), (64, False))),
        *(plans.Tiled(rules.SMALL_WGMMA, width) for width in (16, 96)),
        plans.Tiled(rules.LARGE_WGMMA, 160),
        plans.Expanded(),
    ],
)
def test_every_tile_on_a_ragged_layer(chosen, monkeypatch, force):
    if (
        isinstance(chosen, plans.Tiled)
        and isinstance(chosen.kernel, plans.Wgmma)
        and torch.cuda.get_device_capability() != (9, 0)
    ):
        pytest.skip("needs a Hopper GPU")
    force(linear=chosen)
    monkeypatch.setattr(linear, "linear_tokens_at_once", lambda layer: 333)
    check_grouped("cuda", (3, 300, 2064), (1, 17, 400))
    if isinstance(chosen, plans.Tiled):  # whole steps of K, which are read in place; and whole groups of rows
        check_grouped("cuda", (3, 300, 320), (1, 17, 400))
        check_grouped("cuda", (2, 576, 64), (333,))


@pytest.mark.parametrize("tokens", [3, 3000])
def test_scales_too_wide_for_the_usual_decode(target, tokens):
    weight = fp4(torch.full((128, 64), 2), torch.tensor([140, 90]), 2.0**30, format="mxfp4")
    x = torch.nn.functional.pad(torch.ones(tokens, 32), (32, 0)).half().to(target)
    assert (nm.Fp4Linear(weight.to(target))(x) == 0.25).all()


@pytest.mark.parametrize("precision", ["w4a16", "w4a4"])
def test_a_plain_layer_takes_any_leading_axes(device, precision):
    weight, bias = parts(1, 100, 80)
    layer = nm.Fp4Linear(weight[0], bias[0], precision=precision).to(device)
    for shape in (80,), (2, 3, 80):
        x = randn(*shape, dtype=torch.bfloat16)
        expected = exact(x[..., None, :], weight, bias, precision)[..., 0, :]
        assert worst_row_error(repeated(layer, x.to(device)), expected) < TOLERANCES[x.dtype]


def test_given_and_calibrated_input_scales(device):
    (weight, bias), x = parts(3, 100, 80), randn(9, 3, 80, dtype=torch.bfloat16)
    layer = nm.Fp4GroupedLinear(weight.to(device), bias, precision="w4a4", input_scale=torch.tensor([3e-4, 0, 1.0]))
    for scales in torch.tensor([3e-4, 0, 1.0]), (x.abs().max().float() / 2688).expand(3):
        assert torch.equal(layer.input_scale.cpu(), scales)
        expected = nm.reference.fp4_grouped_linear(x, weight, bias, precision="w4a4", input_scale=scales)
        assert worst_row_error(layer(x.to(device)).cpu(), expected) < TOLERANCES[x.dtype]
        assert worst_row_error(exact(x, weight, bias, "w4a4"), expected) > 0.02
        layer.calibrate(x.to(device))


@pytest.mark.parametrize("grouped", [False, True])
def test_storing_copying_and_filling(device, grouped):
    weight, bias = parts(3, 100, 80)
    kind, weight, bias = (nm.Fp4GroupedLinear, weight, bias) if grouped else (nm.Fp4Linear, weight[1], bias[1])
    layer = kind(weight, bias, precision="w4a4", input_scale=1e-3).to(device)
    state, x = layer.state_dict(), randn(2, 3, 80, dtype=torch.bfloat16).to(device)
    expected = vars(weight) | {"bias": bias, "input_scale": torch.full(weight.shape[:-2], 1e-3)}
    assert {key: value.shape for key, value in state.items()} == {key: value.shape for key, value in expected.items()}
    assert all(same_bits(state[key].cpu().flatten(), expected[key].flatten()) for key in state)
    filled = kind(weight.to("meta"), bias.to("meta"), precision="w4a4")
    with pytest.raises(RuntimeError, match="no weights yet"):
        filled(x)
    filled.load_state_dict(state)
    for twin in (
        filled,
        copy.deepcopy(layer),
        pickle.loads(pickle.dumps(layer)),
        copy.deepcopy(layer).cpu().to(device).half(),
    ):
        assert repr(twin) == repr(layer)
        assert same_bits(twin(x), layer(x))
