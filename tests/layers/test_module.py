"""Fp4Experts as a torch module: moving, copying, storing and filling it."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch

from nibblemoe import Fp4Experts, Fp4Tensor
from nibblemoe.measure.shapes import Shape
from tests.builders import arguments, batch, check, on, same_bits
from tests.memory import peak_growth

SHAPE = Shape(96, 160, 5, 3, "mxfp4", "swiglu_oai", biases=True)
NVFP4 = Shape(96, 160, 5, 3)


def build(device, shape=SHAPE, seed=0, **options):
    return Fp4Experts(**on(device, arguments(shape, seed)), **options)


def assert_same_layer(a, b):
    call = batch(SHAPE, 1, a.device)
    assert repr(a) == repr(b)
    assert same_bits(a(*call), b(*call))


@pytest.mark.parametrize("shape", [SHAPE, NVFP4, Shape(96, 160, 5, 3, activation="relu2", gated=False)])
def test_the_state_dict_is_the_constructors_tensors(device, shape):
    given, expected = on(device, arguments(shape)), {}
    for name in ("gate", "up", "down")[not shape.gated :]:
        expected |= {f"{name}.{field}": getattr(given[name], field) for field in ("codes", "scales", "global_scale")}
        expected |= {f"{name}.bias": given[f"{name}_bias"].float()} if shape.biases else {}
    state = Fp4Experts(**given).state_dict()
    assert list(state) == list(expected)
    assert all(same_bits(state[key], expected[key]) and state[key].is_contiguous() for key in state)


def test_loading_replaces_everything_in_a_layer_that_has_run(device):
    """The first layer's scales are wide, and the second's are not."""
    given = arguments(SHAPE, 1)
    given["up"].scales.view(torch.uint8)[4, 0, 0] = 1
    first, second, layer = Fp4Experts(**on(device, given)), build(device, seed=2), build(device)
    for source in first, second:
        layer(*batch(SHAPE, 1, device))
        stored = safetensors.torch.save({key: value.cpu() for key, value in source.state_dict().items()})
        file = io.BytesIO()
        torch.save(source.state_dict(), file)
        state = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
        assert safetensors.torch.save(dict(state)) == stored
        layer.load_state_dict(state)
        assert_same_layer(layer, source)
        assert layer._spec == source._spec


def test_the_layer_shares_no_memory_with_its_arguments_or_its_state_dict(device):
    given = on(device, arguments(SHAPE))
    before = copy.deepcopy(given)
    layer = Fp4Experts(**given)
    state = layer.state_dict()
    layer.load_state_dict(build(device, seed=1).state_dict())
    assert torch.equal(given["up"].codes, before["up"].codes)
    assert torch.equal(state["up.codes"], before["up"].codes)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (
            "down.codes",
            torch.zeros(5, 96, 79, dtype=torch.uint8),
            r"down.codes: expected \(5, 96, 80\), got \(5, 96, 79\)",
        ),
        ("down.scales", torch.ones(5, 96, 10), "down.scales must be torch.float8_e4m3fn, got torch.float32"),
        ("down.global_scale", torch.tensor([1, 1, torch.inf, 1, 1]), "down.global_scale of expert 2: .* inf"),
    ],
)
def test_a_bad_state_dict_changes_nothing(key, value, message):
    layer = build("cpu", NVFP4)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(build("cpu", NVFP4, 1).state_dict() | {key: value})
    assert_same_layer(layer, build("cpu", NVFP4))


def test_missing_and_unexpected_keys_under_a_prefix():
    model, other = (torch.nn.ModuleDict({"moe": build("cpu", seed=seed)}) for seed in (0, 1))
    state = other.state_dict()
    state["moe.up.zeros"] = state.pop("moe.up.bias")
    result = model.load_state_dict(state, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["moe.up.bias"], ["moe.up.zeros"])
    assert_same_layer(model["moe"], Fp4Experts(**arguments(SHAPE, 1) | {"up_bias": arguments(SHAPE)["up_bias"]}))


@pytest.mark.parametrize("how", ["assign", "to_empty"])
def test_built_from_meta_tensors_and_filled_later(device, how):
    source, layer = build(device), build("meta")
    assert all(tensor.is_meta for tensor in layer.state_dict().values())
    if how == "to_empty":
        layer.to_empty(device=device)
    with pytest.raises(RuntimeError, match="no weights yet"):
        layer(*batch(SHAPE, 1, device))
    layer.load_state_dict(source.state_dict(), assign=how == "assign")
    assert_same_layer(layer, source)


def test_casts_change_no_weight(device):
    layer = build(device)
    assert_same_layer(layer.to(torch.float16).bfloat16().type(torch.float16), build(device))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copies_are_equal_and_independent(device, duplicate):
    layer = build(device, limit=2.0).eval()
    layer.note = "kept"
    twin = duplicate(layer)
    assert (twin.note, twin.training, twin.device) == ("kept", False, layer.device)
    assert_same_layer(twin, layer)
    twin.load_state_dict(build(device, seed=1).state_dict())
    assert_same_layer(layer, build(device, limit=2.0))


def test_a_layer_built_in_inference_mode_can_be_loaded_into_later():
    with torch.inference_mode():
        layer = build("cpu")
    layer.load_state_dict(build("cpu", seed=1).state_dict())
    assert_same_layer(layer, build("cpu", seed=1))


def test_the_default_dtype_and_device_do_not_matter():
    given, expected = arguments(SHAPE), build("cpu")
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            layer = Fp4Experts(**given)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_layer(layer, expected)


@pytest.mark.gpu
def test_moving_between_devices_and_pickling_keep_the_canonical_form():
    layer = build("cpu").cuda()
    assert_same_layer(layer, build("cuda"))
    file = io.BytesIO()
    torch.save(layer, file)
    assert_same_layer(torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=False), build("cpu"))
    assert_same_layer(layer.cpu(), build("cpu"))


@pytest.mark.gpu
def test_a_layer_on_another_gpu_than_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0):
        check(arguments(SHAPE), *(batch(SHAPE, tokens, "cuda:1") for tokens in (1, 4, 100)))


@pytest.mark.parametrize(("format", "bits"), [("nvfp4", 4.5), ("mxfp4", 4.25)])
def test_one_packed_copy(device, format, bits):
    shape = Shape(512, 256, 4, 2, format)
    held = sum(buffer.nbytes for buffer in build(device, shape).buffers())
    assert 8 * held / (shape.experts * shape.expert_weights) == pytest.approx(bits, abs=1e-3)


@pytest.mark.gpu
def test_packing_on_the_gpu_peaks_at_the_final_size_and_a_few_experts():
    shape = Shape(2048, 768, 64, 2)
    layer = build("cpu", shape)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    layer.cuda()
    assert torch.cuda.memory_allocated() - before < 1.02 * shape.layer_bytes
    assert torch.cuda.max_memory_allocated() - before < shape.layer_bytes + 6 * shape.expert_bytes


def test_the_cpu_decodes_little_at_a_time():
    setup = """
from nibblemoe.measure.inputs import Shape, random_calls, random_weights
shape = Shape(2048, 768, 32, 8)
layer, call = nibblemoe.Fp4Experts(**random_weights(shape).arguments()), random_calls(shape, 16)[0]
layer(*(tensor[:1] for tensor in call))
"""
    assert peak_growth(setup, "layer(*call)") < 2 * 4 * Shape(2048, 768, 32, 8).expert_weights


def test_shapes_are_read_from_fp4_tensors_of_any_stride():
    given = arguments(NVFP4)
    both = [
        torch.stack([getattr(given[name], field).view(torch.uint8) for name in ("gate", "up")], 2)
        for field in ("codes", "scales")
    ]
    for index, name in enumerate(("gate", "up")):
        given[name] = Fp4Tensor(
            both[0][:, :, index], both[1][:, :, index].view(torch.float8_e4m3fn), given[name].global_scale
        )
    assert_same_layer(Fp4Experts(**given), build("cpu", NVFP4))
