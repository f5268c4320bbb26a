"""No gradient vanishes in silence: a backward pass through a single op is an error, and inference is not."""

import pytest
import torch

import nibblemoe as nm
from nibblemoe import ops
from nibblemoe.measure.shapes import Shape
from nibblemoe.ops.autograd import Backward
from nibblemoe.ops.library import define
from tests.builders import arguments, batch, on, same_bits
from tests.ops.views import randn

SHAPE = Shape(64, 64, 4, 2)


def calls(device):
    """Functions of x [6, 64], each of which sends it through one op."""
    experts = nm.Fp4Experts(**on(device, arguments(SHAPE)))
    fixed, ids, weights = batch(SHAPE, 6, device)
    stack, table = randn(4, 64, 64, dtype=torch.bfloat16).to(device), randn(8, 32).to(device)
    gate_up, w, rows = stack.repeat(1, 2, 1), ops.quantize_fp4(stack[0], swizzled=True), torch.arange(6, device=device)
    cache = fixed.view(1, 1, 6, 64)

    def rope(x, **keywords):
        return ops.rope(x.view(6, 2, 32), None, rows, table, **keywords)[0].flatten(1)

    def attention(x, **keywords):
        return ops.paged_attention(x[:, None], cache, cache, 0 * rows[:, None], rows + 1, **keywords)[:, 0]

    return {
        "grouped_fp4_matmul": lambda x: ops.grouped_fp4_matmul(x, experts.packed_down, rows[:5]),
        "grouped_matmul": lambda x: ops.grouped_matmul(x, stack, rows[:5]),
        "dense_experts": lambda x: ops.dense_experts(x, ids, weights, gate_up, stack),
        "fp4_gemv": lambda x: ops.fp4_gemv(x, *w[:2]),
        "quantize_fp4": lambda x: ops.quantize_fp4(x).global_scale,
        "route": lambda x: ops.route(x, 2).topk_weights[:, :1],
        "expand": lambda x: ops.expand(x, rows, 1),
        "combine": lambda x: ops.combine(x, ids, weights),
        "rms_norm": lambda x: ops.rms_norm(x, fixed[0]),
        "rms_norm, into a buffer": lambda x: ops.rms_norm(x, fixed[0], out=torch.empty_like(fixed)),
        "fused_add_rms_norm": lambda x: ops.fused_add_rms_norm(x, fixed, fixed[0])[1],
        "fused_add_rms_norm, in place": lambda x: ops.fused_add_rms_norm(x + 0, fixed + 0, fixed[0], inplace=True)[0],
        "silu_and_mul": lambda x: ops.silu_and_mul(x.repeat(1, 2)),
        "silu_and_mul, into a buffer": lambda x: ops.silu_and_mul(x.repeat(1, 2), out=torch.empty_like(fixed)),
        "rope": rope,
        "rope, in place": lambda x: rope(x + 0, inplace=True),
        "paged_attention": attention,
        "paged_attention, into a buffer": lambda x: attention(x, out=torch.empty_like(fixed)[:, None]),
    }


def check(function, name, x, expected):
    out = function(x)
    assert same_bits(out.detach(), expected), name
    with pytest.raises(RuntimeError, match=f"{name.partition(',')[0]}.* has no backward pass"):
        out.sum().backward()
    assert x.grad is None


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_backward_pass_is_an_error_and_the_forward_pass_is_as_ever(device, backend):
    x = batch(SHAPE, 6, device, seed=1)[0].requires_grad_()
    for name, call in calls(device).items():

        def residual(x, call=call):
            return x + call(x)

        with torch.no_grad():
            expected = residual(x)
        torch.compiler.reset()
        check(torch.compile(residual, backend=backend, fullgraph=True) if backend else residual, name, x, expected)


def test_under_inductor_with_any_number_of_tokens(device):
    def refused(x):
        return x + ops.rms_norm(x, gains)

    gains = randn(64, dtype=torch.bfloat16).to(device)
    torch.compiler.reset()
    compiled = torch.compile(refused, fullgraph=True, dynamic=True)
    for tokens in 5, 9:
        expected = refused(x := batch(SHAPE, tokens, device)[0])
        check(compiled, "rms_norm", x.requires_grad_(), expected)


@pytest.mark.parametrize(("backend", "whole"), [(None, True), ("aot_eager", True), ("aot_eager", False)])
def test_parts_of_a_projection_turn_in_place_and_a_backward_pass_is_an_error(backend, whole):
    """Outside the compiler, PyTorch itself refuses to use a part of a split again once it has been written."""

    def turned(x):
        both = x + 0
        q, k, v = both.split([2, 1, 1], 1)
        ops.rope(q, k, torch.arange(6), table, inplace=True)
        return 2 * both if whole else q + v

    x, table = randn(6, 4, 32), randn(8, 32)
    expected = turned(x)
    torch.compiler.reset()
    function = torch.compile(turned, backend=backend, fullgraph=True) if backend else turned
    check(function, "", x.requires_grad_(), expected)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_view_that_is_passed_in_can_be_overwritten(backend):
    def normalise(part):
        return ops.rms_norm(part, gains, out=part) * 2

    x, gains = randn(6, 64), randn(64)
    expected = normalise(x[:3].clone())
    torch.compiler.reset()
    function = torch.compile(normalise, backend=backend, fullgraph=True) if backend else normalise
    check(lambda x: function((x + 0)[:3]), "", x.requires_grad_(), expected)


def test_a_gradient_that_passes_no_op_arrives():
    x = randn(6, 64).requires_grad_()
    (x + ops.rms_norm(x.detach(), x[0].detach()) + ops.route(x, 1).topk_ids).sum().backward()
    assert (x.grad == 1).all()


def test_an_op_can_bring_its_backward_pass():
    backward = Backward(lambda gradient, wanted, x: (2 * gradient,), inputs=1)
    double = define("test_double(Tensor x) -> Tensor", lambda x: 2 * x, torch.empty_like, backward)
    for function in double, torch.compile(double, backend="aot_eager", fullgraph=True):
        x = randn(3).requires_grad_()
        function(x).sum().backward()
        assert (x.grad == 2).all()
