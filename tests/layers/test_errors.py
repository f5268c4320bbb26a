"""A mistake is an error that names the argument, what was expected and what came."""

import sys
from types import SimpleNamespace

import pytest
import torch

from nibblemoe import Fp4Experts, Fp4Tensor
from nibblemoe.measure.shapes import Shape
from nibblemoe.ops import experts as ops
from tests.builders import arguments, batch, identity, on

SHAPE = Shape(64, 32, 4, 2)
GIVEN = arguments(SHAPE)


def with_scale_byte(weight, expert, byte):
    scales = weight.scales.clone()
    scales.view(torch.uint8)[expert, 1, 0] = byte
    return Fp4Tensor(weight.codes, scales, weight.global_scale)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"activation": "swish"}, "activation must be one of silu, .*, got 'swish'"),
        ({"limit": 0}, "limit must be a positive number or None, got 0"),
        ({"limit": float("nan")}, "limit must be a positive"),
        ({"alpha": 1.7}, "alpha belongs to activation .*'swiglu_oai'.*, not to 'silu'"),
        ({"activation": "swiglu_oai", "alpha": float("inf")}, "alpha must be a positive, finite"),
        ({"gate": None, "limit": 7.0}, "limit clamps a gate"),
        ({"gate": None, "activation": "swiglu_oai"}, "needs a gate"),
        ({"gate": None, "activation": "situ"}, "needs a gate"),
        ({"activation": "situ", "limit": float("inf")}, "limit of 'situ' must be from"),
        ({"gate": None, "gate_bias": torch.zeros(4, 32)}, "gate_bias is given, and gate is None"),
        ({"precision": "w2a2"}, "precision must be one of w4a16, w4a8, w4a4, w4i8, got 'w2a2'"),
        ({"weight_on_input": "no"}, "weight_on_input must be True or False"),
        ({"up": torch.zeros(4, 32, 64)}, "up must be an Fp4Tensor, got Tensor"),
        ({"up": GIVEN["up"][0]}, r"up must be \[E, I, H\].*got \(32, 64\)"),
        ({"down": GIVEN["up"]}, r"down must be \(4, 64, 32\) .* got \(4, 32, 64\)"),
        ({"gate": GIVEN["gate"][:3]}, r"gate must be \(4, 32, 64\) .* got \(3, 32, 64\)"),
        ({"down": arguments(Shape(64, 32, 4, 2, "mxfp4"))["down"]}, "down is mxfp4 and up is nvfp4"),
        ({"down": GIVEN["down"].to("meta")}, "down is on meta and up on cpu"),
        ({"down_bias": torch.zeros(4, 32)}, r"down_bias must be \(4, 64\), got \(4, 32\)"),
        ({"up_bias": torch.full((4, 32), torch.nan)}, "up.bias of expert 0: it holds NaN or inf"),
        ({"gate": with_scale_byte(GIVEN["gate"], 2, 0x7F)}, r"gate.scales of expert 2: .* \(1, 0\) is NaN"),
        (
            {"up": Fp4Tensor(GIVEN["up"].codes, GIVEN["up"].scales, 1e38)},
            "up.global_scale of expert 0: 1e\\+38 is over",
        ),
        ({"gate": None, "up": identity(16, 4097), "down": identity(16, 4097)}, "at most 4096 experts, got 4097"),
    ],
)
def test_constructor(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Fp4Experts(**GIVEN | change)


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda x: x[:, :48], r"x must be \[T, 64\], got \(4, 48\)"),
        (0, lambda x: x[None], r"x must be \[T, 64\], got \(1, 4, 64\)"),
        (0, lambda x: x.double(), "x must be bfloat16 or float16.*got torch.float64"),
        (1, lambda ids: ids[:3], r"topk_ids must be \[4, k\].*got \(3, 2\)"),
        (1, lambda ids: ids.repeat(1, 33), r"k from 1 to 64, got \(4, 66\)"),
        (1, lambda ids: ids.float(), "topk_ids must be int32 or int64, got torch.float32"),
        (1, lambda ids: ids.tolist(), "topk_ids must be a tensor, got list"),
        (2, lambda weights: weights.new_ones(4, 3), r"topk_weights must be \(4, 2\) like topk_ids, got \(4, 3\)"),
        (2, lambda weights: weights.long(), "topk_weights must be float32.*got torch.int64"),
        (2, lambda weights: weights.to("meta"), "topk_weights is on meta and the layer's weights are on c"),
    ],
)
def test_call(device, index, change, message):
    call = list(batch(SHAPE, 4, device))
    call[index] = change(call[index])
    with pytest.raises((ValueError, TypeError), match=message):
        Fp4Experts(**on(device, GIVEN))(*call)


@pytest.mark.gpu
def test_calls_that_only_a_gpu_refuses():
    layer = Fp4Experts(**on("cuda", GIVEN))
    with pytest.raises(ValueError, match="x is on cpu and the layer's weights are on cuda:0"):
        layer(*batch(SHAPE, 4))
    with pytest.raises(TypeError, match=r"float32 on the CPU, got torch\.float32"):
        layer(*batch(SHAPE, 4, "cuda", torch.float32))


@pytest.mark.parametrize(
    ("capability", "precision", "message"),
    [
        ((7, 5), "w4a16", "need sm_80 or later, and Card is sm_75"),
        ((8, 6), "w4a8", "'w4a8' needs FP8, from sm_89 on, and Card is sm_86"),
        ((9, 0), "w4a16", "need Triton 3.6 or later, which did not import"),
    ],
)
def test_a_gpu_that_cannot_run_the_layer_is_refused_with_the_reason(monkeypatch, capability, precision, message):
    card = SimpleNamespace(name="Card", major=capability[0], minor=capability[1], multi_processor_count=40)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Card")
    monkeypatch.setattr(ops, "gpu_kernels", ops.gpu_kernels.__wrapped__)
    monkeypatch.setitem(sys.modules, "nibblemoe.kernels.gpu.moe.experts", None)
    with pytest.raises(RuntimeError, match=message):
        ops.check_device(precision, torch.device("cuda"))


@pytest.mark.parametrize("total", [1, 8.0])
def test_total_experts(total):
    with pytest.raises(ValueError, match="total_experts must be a whole number of at least"):
        Fp4Experts(**GIVEN, total_experts=total)


@pytest.mark.parametrize(
    ("given", "message"), [((-1, 2), "max_tokens must be"), ((8, 65), "top_k must be"), ((8, 2.0), "top_k must be")]
)
def test_warmup(given, message):
    with pytest.raises(ValueError, match=message):
        Fp4Experts(**GIVEN).warmup(*given)
