"""Values that every backend must get right: scales, ranges, activations and biases."""

import pytest
import torch

from nibblemoe import Fp4Experts, Fp4Tensor
from nibblemoe.measure.shapes import Shape
from tests.builders import arguments, batch, check, fp4, identity, on, run, to_first_expert

DTYPES = [torch.bfloat16, torch.float16]


def first_outputs(device, given, values, dtype=torch.bfloat16, **options):
    """One token that starts with `values`, through expert 0."""
    x = torch.zeros(1, given["up"].shape[-1], dtype=dtype)
    x[0, : len(values)] = torch.tensor(values)
    return run(Fp4Experts(**on(device, given), **options), *to_first_expert(x.to(device)))[0].float().cpu()


def test_gate_and_up_keep_their_own_global_scales(backend):
    given = {"gate": identity(64, global_scale=0.5), "up": identity(64, global_scale=5.0), "down": identity(64)}
    assert first_outputs(backend, given, [4.0])[0] == pytest.approx(35.23, rel=4e-3)


def every_code_under(scale_bytes, format):
    """[E, 64, 64] with one scale byte for each two rows, and all 16 codes in each block."""
    scale_bytes = torch.cat([scale_bytes, scale_bytes[-1:].expand(-len(scale_bytes) % 32)])
    nibbles = (torch.arange(64) + torch.arange(64)[:, None]).remainder(16).expand(len(scale_bytes) // 32, 64, 64)
    return fp4(nibbles, scale_bytes.repeat_interleave(2).view(-1, 64, 1), format=format)


def exposed(device, weight, side, dtype=torch.bfloat16):
    """The weights of up or of down as the layer multiplies by them, read off one-hot tokens."""
    experts, one = weight.shape[0], identity(64, weight.shape[0], format=weight.format)
    # silu(32) is 32 in float32, so this gate is a constant that down's global scale, or up's, takes out again.
    gate = fp4(torch.full((experts, 64, 64), 2), global_scale=32.0, format=weight.format)
    one = Fp4Tensor(one.codes, one.scales, 1 / 32)
    up, down = (weight, one) if side == "up" else (one, weight)
    layer = Fp4Experts(gate.to(device), up.to(device), down.to(device))
    x, ids, weights = to_first_expert(torch.eye(64, dtype=dtype, device=device).repeat(experts, 1))
    ids += torch.arange(experts, dtype=torch.int32, device=device).repeat_interleave(64)[:, None]
    return run(layer, x, ids, weights).view(experts, 64, 64).mT.float().cpu()


@pytest.mark.parametrize("side", ["up", "down"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_finite_nvfp4_scale_is_exact(backend, side, dtype):
    weight = every_code_under(torch.cat([torch.arange(0x7F), 0x80 + torch.arange(0x7F)]), "nvfp4")
    assert torch.equal(exposed(backend, weight, side, dtype), weight.dequantize())


def test_nvfp4_scales_are_not_flushed_under_a_small_global_scale(backend):
    weight = every_code_under(torch.arange(0x7F), "nvfp4")
    weight = Fp4Tensor(weight.codes, weight.scales, 2e-5)
    torch.testing.assert_close(exposed(backend, weight, "up"), weight.dequantize(), rtol=2**-8, atol=0)


@pytest.mark.parametrize("side", ["up", "down"])
@pytest.mark.parametrize(
    "scale_bytes",
    [torch.arange(103, 128), torch.arange(0, 25), torch.tensor([0, 103, 127, 145]), torch.arange(246)],
    ids=["widest-narrow", "subnormal", "far-apart", "all"],
)
def test_mxfp4_scales_are_exact(backend, side, scale_bytes):
    weight = every_code_under(scale_bytes, "mxfp4")
    assert torch.equal(exposed(backend, weight, side), weight.dequantize())


def test_the_largest_mxfp4_scales_are_exact(backend):
    weight = fp4(torch.ones(1, 64, 64), torch.arange(191, 255).view(1, 64, 1), format="mxfp4")
    assert torch.equal(exposed(backend, weight, "down"), weight.dequantize())


@pytest.mark.parametrize("scale_bytes", [[103, 115, 127], [0, 103, 127, 145]], ids=["narrow", "wide"])
def test_float16_input_is_not_rounded_or_flushed_by_mxfp4_scales(backend, scale_bytes):
    """Two inputs that are equal in bfloat16 cancel to 2^-10, under each scale in turn."""
    for live in range(len(scale_bytes)):
        nibbles, scales = torch.zeros(1, 64, 64), torch.full((1, 64, 1), 127)
        nibbles[0, : len(scale_bytes), :2] = torch.tensor([2, 10])
        scales[0, : len(scale_bytes), 0] = torch.tensor(scale_bytes)
        back = torch.zeros(1, 64, 64)
        back[0, 0, live] = 2
        given = {
            "gate": fp4(2 * (torch.arange(64) == 2).expand(1, 64, 64), global_scale=32.0, format="mxfp4"),
            "up": fp4(nibbles, scales, format="mxfp4"),
            "down": fp4(back, 254 - scale_bytes[live], global_scale=2**-15, format="mxfp4"),
        }
        assert first_outputs(backend, given, [1024 + 1, 1024, 1], torch.float16)[0] == 2**-10


def test_blocks_of_zeros_do_not_count_towards_the_span_of_mxfp4_scales(backend):
    shape = Shape(128, 64, 4, 2, "mxfp4")
    given = arguments(shape)
    for name in "gate", "up", "down":
        given[name].codes[:, ::3, :16] = 0x88
        given[name].scales.view(torch.uint8)[:, ::3, 0] = 0
    layer = check(given, batch(shape, 9, backend))
    assert not layer._spec.full_range_up
    assert not layer._spec.full_range_down


def test_float16_inner_sums_do_not_overflow(backend):
    gate = fp4(2 * (torch.arange(256) == 0).expand(1, 256, 256), global_scale=32.0)
    given = {
        "gate": gate,
        "up": fp4(torch.full((1, 256, 256), 7), 0x7E, 2**-12),
        "down": identity(256, global_scale=1 / 32),
    }
    assert first_outputs(backend, given, [1.0] * 256, torch.float16).tolist() == [168.0] * 256


def test_float16_activations_do_not_overflow(backend):
    given = {"gate": identity(64), "up": identity(64), "down": identity(64, global_scale=2**-8)}
    assert first_outputs(backend, given, [300.0], torch.float16)[0] == pytest.approx(351.6, rel=2e-3)


@pytest.mark.parametrize(
    ("options", "expected"), [({}, -144.0), ({"limit": 10.0}, -100.0), ({"activation": "swiglu_oai"}, -42.0)]
)
def test_clamps(backend, options, expected):
    given = {"gate": identity(64), "up": identity(64, global_scale=-1.0), "down": identity(64)}
    assert first_outputs(backend, given, [12.0], **options)[0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("activation", ["silu", "swiglu_step", "situ"])
def test_nan_passes_through_a_clamp(backend, activation):
    given = {"gate": identity(64), "up": identity(64), "down": identity(64)}
    assert first_outputs(backend, given, [float("nan")], activation=activation, limit=10.0).isnan().all()


@pytest.mark.parametrize(
    ("options", "function"),
    [
        ({"activation": "swiglu_step", "limit": 1.5}, lambda x: (x * x.sigmoid()).clamp(max=1.5) * x.clamp(-1.5, 1.5)),
        (
            {"activation": "situ", "alpha": 4, "limit": 25},
            lambda x: 100 * (x / 4).tanh() * x.sigmoid() * (x / 25).tanh(),
        ),
        ({"activation": "situ"}, lambda x: x.tanh() * x.sigmoid() * x),
        ({"activation": "relu2_capped", "alpha": 3}, lambda x: (3 * (x / 3).tanh()).relu() ** 2 * x),
    ],
    ids=["step", "situ", "situ-with-plain-up", "capped"],
)
def test_bounded_forms_point_by_point(backend, options, function):
    """Down to sizes at which a tanh made from a sigmoid has no digits left."""
    sizes = torch.cat([torch.logspace(-9, -1, 12), torch.logspace(-0.7, 1.8, 20)])
    x = torch.cat([sizes, -sizes]).bfloat16().double()
    given = {"gate": identity(64), "up": identity(64), "down": identity(64)}
    out = first_outputs(backend, given, x.tolist(), **options)
    torch.testing.assert_close(out.double(), function(x), rtol=2**-8, atol=0)


def test_experts_without_a_gate_use_all_their_rows(backend):
    given = {"gate": None, "up": identity(64), "down": identity(64)}
    out = first_outputs(backend, given, [-3.0, 2.0] * 32, activation="relu2")
    assert out.tolist() == [0.0, 4.0] * 32


@pytest.mark.parametrize(
    ("activation", "function"),
    [("gelu", torch.nn.GELU()), ("gelu_tanh", torch.nn.GELU("tanh")), ("silu", torch.nn.SiLU())],
)
def test_activations_match_torch_point_by_point(backend, activation, function):
    """Between -4 and -2 the two GELUs differ by far more than this tolerance."""
    x = torch.linspace(-4, 4, 64).bfloat16().float()
    given = {"gate": identity(64), "up": identity(64), "down": identity(64)}
    out = first_outputs(backend, given, x.tolist(), activation=activation)
    torch.testing.assert_close(out, function(x) * x, rtol=2**-8, atol=2e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (Shape(256, 192, 8, 3), {}),
        (Shape(160, 96, 8, 3, "mxfp4", "swiglu_oai", biases=True), {"alpha": 1.3, "limit": 1.5}),
        (Shape(96, 160, 8, 3, "nvfp4", "relu2", biases=True, gated=False), {"weight_on_input": True}),
        (Shape(128, 96, 30, 22, "mxfp4", "situ"), {"alpha": 0.5, "limit": 0.7}),
        (Shape(128, 96, 8, 3, "nvfp4", "swiglu_step"), {"limit": 0.5}),
    ],
    ids=["swiglu", "gpt-oss", "ungated-weight-on-input", "situ-top-22", "step"],
)
def test_random_layers(backend, dtype, shape, options):
    check(arguments(shape) | options, *(batch(shape, tokens, backend, dtype) for tokens in (1, 70)))


@pytest.mark.parametrize("kept", ["gate_bias", "up_bias", "down_bias"])
def test_each_bias_works_alone(target, kept):
    shape = Shape(160, 96, 8, 3, biases=True)
    given = {name: value for name, value in arguments(shape).items() if name == kept or "bias" not in name}
    check(given, batch(shape, 1, target))


def test_float32_on_the_cpu_ignores_autocast():
    shape = Shape(96, 160, 8, 3, activation="gelu", biases=True)
    call = batch(shape, 9, dtype=torch.float32)
    layer = check(arguments(shape), call)
    with torch.autocast("cpu", torch.bfloat16):
        out = layer(*call)
    assert torch.equal(out, layer(*call))
