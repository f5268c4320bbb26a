"""precision="w4a4", and the input scales that it uses."""

import pickle

import pytest
import torch
from safetensors.torch import load_file

import nibblemoe as nm
from nibblemoe.kernels.cpu import choice
from nibblemoe.measure.error import layer_error, tolerance, worst_row_error
from nibblemoe.measure.shapes import Shape
from tests.builders import arguments, batch, identity, on, run, same_bits, to_first_expert
from tests.checkpoint.builders import MODELS, copy_model, editing_tensors

SHAPE = Shape(1104, 336, 4, 2)
SCALES = {
    "up_input_scale": torch.tensor([1e-3, 3e-3, 0, 5e-4]),
    "down_input_scale": torch.tensor([2e-3, 0, 1e-3, 1e-2]),
}
kernels = pytest.mark.parametrize(
    "backend",
    [*choice.NAMES, *(pytest.param(name, marks=pytest.mark.gpu) for name in ("gemv", "wgmma", "mma"))],
    indirect=True,
)


def fixture_call(model, device="cpu", dtype=torch.float32):
    expected = load_file(MODELS / model / "expected.safetensors", device=device)
    return expected, (expected["moe_x"].to(dtype), expected["moe_topk_ids"], expected["moe_topk_weights"])


@pytest.mark.parametrize("model", ["ct_nvfp4_qwen3_moe", "ct_nvfp4_granitemoe", "ct_mxfp4_qwen3_moe"])
def test_reproduces_llm_compressor(model):
    expected, call = fixture_call(model)
    layer = nm.load_experts(MODELS / model, expected["layer"], precision="w4a4")
    assert worst_row_error(layer(*call), expected["moe_out_a4"]) < 1e-5
    assert layer_error(layer, call, expected["moe_out_a4"]) < 1e-5


@pytest.mark.parametrize("model", ["ct_nvfp4_qwen3_moe", "ct_mxfp4_qwen3_moe", "modelopt_nvfp4_llama4"])
def test_a_checkpoints_layer_in_16_bits(device, model):
    expected, call = fixture_call(model, device, torch.bfloat16)
    layer = nm.load_experts(MODELS / model, expected["layer"], device, precision="w4a4")
    assert all(scales.all() == (layer.format == "nvfp4") for scales in layer.input_scales.values())
    assert layer_error(layer, call, run(layer, *call)) < tolerance(layer, torch.bfloat16)


@kernels
@pytest.mark.parametrize(
    ("shape", "options", "dtype"),
    [
        (SHAPE, SCALES, torch.bfloat16),
        (SHAPE, SCALES | {"weight_on_input": True, "gate_input_scale": 2e-3}, torch.float16),
        (Shape(4128, 352, 4, 2, "mxfp4", "swiglu_oai", biases=True), {}, torch.float16),
        (Shape(4112, 48, 4, 2, activation="relu2", gated=False), {}, torch.bfloat16),
    ],
)
def test_each_product_of_a_ragged_layer_agrees_with_the_reference(backend, shape, options, dtype):
    given = on(backend, arguments(shape) | options)
    layer = nm.Fp4Experts(**given, precision="w4a4")
    for tokens in 1, 19, 290:
        call = batch(shape, tokens, backend, dtype)
        call[1][2::7, 0], call[1][5:6] = -1, 4
        assert layer_error(layer, call, run(layer, *call), given) < tolerance(layer, dtype)
        assert layer_error(layer, call, nm.reference.fp4_experts(*call, **given), given) > 0.05


@kernels
def test_a_row_is_rounded_as_quantize_rounds_it(backend):
    """Through two identities and a square, where every step is exact."""
    x = (batch(Shape(1104, 16, 1, 1), 30)[0].abs() * torch.logspace(-5, 5, 30)[:, None]).bfloat16()
    layer = nm.Fp4Experts(None, identity(1104), identity(1104), "relu2", precision="w4a4").to(backend)
    call = to_first_expert(x.to(backend))
    inner = layer._activations(*call).cpu()
    torch.testing.assert_close(inner.float(), nm.quantize(x[:, None]).dequantize().square(), rtol=2**-8, atol=0)
    torch.testing.assert_close(layer(*call).cpu().float(), nm.quantize(inner).dequantize()[:, 0], rtol=2**-8, atol=0)


@kernels
@pytest.mark.parametrize("scales", [{}, {"up_input_scale": 1e-3, "down_input_scale": 2e-3}])
def test_no_row_affects_another(backend, scales):
    layer = nm.Fp4Experts(**on(backend, arguments(SHAPE)), **scales, precision="w4a4")
    x, ids, weights = batch(SHAPE, 19, backend)
    before = layer(x, ids, weights)
    x[0], x[1], x[2, 7], x[3, 7] = 0, 1000 * x[1], torch.nan, torch.inf
    out = run(layer, x, ids, weights)
    assert not out[0].any()
    assert out[1].isfinite().all()
    assert out[2:4].isnan().all()
    assert same_bits(out[4:], before[4:])


@pytest.mark.parametrize("value", [None, 0.0, 1e-42, -1.0, torch.inf, torch.nan])
@pytest.mark.parametrize(
    ("model", "name"),
    [("modelopt_nvfp4_mixtral", "w2.input_scale"), ("ct_nvfp4_granitemoe", "down_proj.input_global_scale")],
)
def test_an_unusable_scale_becomes_a_dynamic_one_for_that_expert_alone(model, name, value, tmp_path):
    folder = copy_model(model, tmp_path)
    with editing_tensors(folder / "model.safetensors") as tensors:
        scale = tensors.pop(key := f"model.layers.0.block_sparse_moe.experts.2.{name}")
        if value is not None:
            tensors[key] = scale.fill_(value)
    (expected, call), intact = fixture_call(model), nm.load_experts(MODELS / model, 0, precision="w4a4")
    layer, others = nm.load_experts(folder, 0, precision="w4a4"), (call[1] != 2).all(1)
    assert (layer.input_scales["down"] != intact.input_scales["down"]).nonzero().tolist() == [[2]]
    assert same_bits(layer(*call)[others], intact(*call)[others])
    assert worst_row_error(layer(*call), expected["moe_out"]) < 0.4


@pytest.mark.parametrize("on_input", [False, True])
def test_calibration_takes_the_largest_routed_values(device, on_input):
    given = on(device, arguments(SHAPE)) | {"weight_on_input": on_input}
    layer, (x, ids, weights) = nm.Fp4Experts(**given, precision="w4a4"), batch(SHAPE, 19, device)
    x[0], ids[0], ids[ids == 3] = torch.nan, -1, 1
    layer.calibrate(x, ids, weights)
    inputs = x[1:, None].float() * (weights[1:, :, None] if on_input else 1)
    inner = nm.reference.experts.Stages(**given).activations(x, ids, weights)
    for name, seen in ("gate", inputs), ("up", inputs), ("down", inner):
        torch.testing.assert_close(layer.input_scales[name], (seen.abs().max() / 2688).expand(4), rtol=1e-5, atol=0)
    assert layer_error(layer, (x, ids, weights), layer(x, ids, weights)) < tolerance(layer, x.dtype)


@pytest.mark.parametrize(
    ("factor", "shift", "message"), [(0, 0, "is 0,"), (torch.nan, 0, "is nan"), (1, 4, "is empty")]
)
def test_a_batch_that_cannot_calibrate_changes_nothing(factor, shift, message):
    layer, (x, ids, weights) = nm.Fp4Experts(**arguments(SHAPE), **SCALES), batch(SHAPE, 5)
    with pytest.raises(ValueError, match=message):
        layer.calibrate(x * factor, ids + shift, weights)
    assert torch.equal(layer.input_scales["up"], SCALES["up_input_scale"])


def test_scales_are_optional_keys_that_travel_with_their_weights(device):
    plain, scaled = (nm.Fp4Experts(**arguments(SHAPE), **each, precision="w4a4").to(device) for each in ({}, SCALES))
    assert set(scaled.state_dict()) - set(plain.state_dict()) == {"up.input_scale", "down.input_scale"}
    layer, call = nm.Fp4Experts(**on("meta", arguments(SHAPE)), precision="w4a4"), batch(SHAPE, 5, device)
    assert not same_bits(plain(*call), scaled(*call))
    for source in scaled, plain:
        layer.load_state_dict(source.state_dict())
        assert same_bits(layer(*call), source(*call))
        assert same_bits(pickle.loads(pickle.dumps(source))(*call), source(*call))
    layer.load_state_dict({key: value for key, value in scaled.state_dict().items() if "input" in key}, strict=False)
    assert same_bits(layer(*call), scaled(*call))
