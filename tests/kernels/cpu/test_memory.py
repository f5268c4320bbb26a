"""The kernel works on bare addresses. It must stay inside its buffers, and they must grow no faster than the work."""

import sys

import pytest
import torch

from nibblemoe import Fp4Experts, Fp4GroupedLinear, Fp4Tensor
from nibblemoe.kernels import cpu
from nibblemoe.kernels.cpu import choice, queue
from nibblemoe.measure.shapes import Shape
from tests.builders import arguments, batch, same_bits
from tests.kernels.cpu.margins import MARGIN, Fenced, Poisoned
from tests.memory import peak_growth


@pytest.fixture(params=[Poisoned, Fenced])
def confined(request, monkeypatch, set_threads):
    """Checks that a call gives the same bits when all of its tensors, scratch included, lie between margins."""
    if request.param is Fenced and sys.platform == "win32":
        pytest.skip("needs mprotect")
    set_threads(2)
    monkeypatch.setattr(queue, "_WORK_A_THREAD", 1)

    def check(function, *given):
        memory, expected = request.param(), function(*given)
        buffers = [] if not isinstance(function, torch.nn.Module) else list(function.named_buffers())
        with monkeypatch.context() as patch:
            patch.setattr(queue, "allocate", memory.allocate)
            moved = {name: memory.copy(buffer) for name, buffer in buffers}
            given = tuple(map(memory.copy, given))
            out = torch.func.functional_call(function, moved, given) if moved else function(*given)
        memory.check()
        assert out.isfinite().all()
        assert same_bits(out, expected)

    return check


@pytest.mark.parametrize("precision", ["w4a16", "w4a8", "w4a4", "w4i8"])
@pytest.mark.parametrize(
    "shape",
    [Shape(16, 16, 1, 1), Shape(336, 80, 3, 3, biases=True), Shape(96, 288, 3, 2, "mxfp4", gated=False)],
    ids=str,
)
def test_ragged_experts_and_ids_out_of_range(instructions, confined, shape, precision):
    layer = Fp4Experts(**arguments(shape), precision=precision)
    outside = torch.tensor([-1, shape.experts, -(2**31), 2**31 - 1, 2**32, -(2**63), 2**63 - 1])
    for tokens, dtype in (1, torch.float32), (7, torch.bfloat16), (13, torch.float32), (197, torch.bfloat16):
        x, ids, weights = batch(shape, tokens, dtype=dtype)
        confined(layer, x, torch.full(ids.shape, shape.experts - 1), weights)
        ids, bad = ids.long(), torch.arange(0, ids.numel(), 3)
        ids.view(-1)[bad], weights.view(-1)[bad] = outside[bad % len(outside)], torch.nan
        confined(layer, x, ids, weights)


@pytest.mark.parametrize("rows", [1, 17, 63, 65])
def test_ragged_linear_layers(instructions, confined, rows):
    whole = arguments(Shape(48, 80, 2, 1))["up"]
    weight = Fp4Tensor(whole.codes[:, :rows], whole.scales[:, :rows], whole.global_scale)
    layer = Fp4GroupedLinear(weight, torch.ones(2, rows))
    for tokens, dtype in (1, torch.float32), (11, torch.float32), (11, torch.bfloat16):
        confined(layer, torch.randn(tokens, 2, 48, dtype=dtype))


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 16), (7, 48), (33, 131)])
def test_ragged_bfloat16_rows(confined, rows, columns):
    confined(cpu.run_row, *(torch.randn(shape).bfloat16() for shape in [(1, columns), (rows, columns), (rows,)]))


@pytest.mark.parametrize(
    ("name", "change"),
    [("weights", lambda t: t[:-1]), ("factors", lambda t: t.half()), ("bias", lambda t: t.mT.contiguous().mT)],
)
def test_a_buffer_that_was_changed_from_outside_is_refused(monkeypatch, name, change):
    monkeypatch.setenv(choice.SWITCH, "portable")
    shape = Shape(32, 32, 3, 2, biases=True)
    layer = Fp4Experts(**arguments(shape))
    setattr(layer._up, name, change(getattr(layer._up, name)))
    with pytest.raises(ValueError, match=f"buffer '{name}' must be contiguous"):
        layer(*batch(shape, 1))


def test_scratch_follows_the_tokens_and_not_the_experts(monkeypatch):
    monkeypatch.setenv(choice.SWITCH, "portable")

    def scratch(experts, tokens):
        shape, memory = Shape(64, 64, experts, 4), Poisoned()
        monkeypatch.setattr(queue, "allocate", memory.allocate)
        Fp4Experts(**arguments(shape))(*batch(shape, tokens))
        return sum(len(block) - 2 * MARGIN for block in memory.blocks)

    assert scratch(100, 1000) < 1.01 * scratch(10, 1000)
    assert scratch(10, 10_000) < 10 * scratch(10, 1000)


def test_a_long_batch_needs_bounded_scratch():
    setup = """
from nibblemoe.kernels.cpu import fused
from nibblemoe.measure.inputs import Shape, random_calls, random_weights
fused._SCRATCH_BYTES = 4 << 20
shape = Shape(32, 256, 8, 8)
layer, call = nibblemoe.Fp4Experts(**random_weights(shape).arguments()), random_calls(shape, 20_000)[0]
layer(*(tensor[:9] for tensor in call))
"""
    assert peak_growth(setup, "layer(*call)") < 20 << 20  # the activations alone would take 164 MB
