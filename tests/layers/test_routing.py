"""Sizes, ids and weights that go wrong in other libraries."""

import random

import pytest
import torch

from nibblemoe import Fp4Experts, Fp4Tensor, reference
from nibblemoe.measure.error import worst_row_error
from nibblemoe.measure.inputs import random_weights
from nibblemoe.measure.shapes import Shape
from tests.builders import TOLERANCES, arguments, batch, check, on, run, same_bits

SMALL = Shape(256, 192, 8, 4)


@pytest.fixture
def layer(backend):
    return Fp4Experts(**on(backend, arguments(SMALL)))


def call_with(layer, ids, weights, dtype=torch.int32):
    x = batch(SMALL, len(ids), layer.device)[0]
    return run(layer, x, torch.tensor(ids, dtype=dtype, device=x.device), torch.tensor(weights, device=x.device))


def test_no_tokens(target):
    layer = Fp4Experts(**on(target, arguments(SMALL)))
    out = layer(*batch(SMALL, 0, target, torch.float16))
    assert (out.shape, out.dtype) == ((0, SMALL.hidden), torch.float16)


@pytest.mark.parametrize(("hidden", "inner"), [(16, 16), (96, 160), (2880, 704), (1104, 336)])
def test_ragged_sizes(backend, hidden, inner):
    shape = Shape(hidden, inner, 5, 3)
    check(arguments(shape), *(batch(shape, tokens, backend) for tokens in (1, 17, 129)))


@pytest.mark.parametrize(
    ("dtype", "outside"),
    [(torch.int32, [-1, 8, -2, 2**31 - 1, -(2**31)]), (torch.int64, [-1, 8, -2, 2**32 + 1, -(2**32) + 1])],
)
def test_ids_outside_the_layer_add_nothing(layer, dtype, outside):
    nan = float("nan")
    alone = call_with(layer, [[2, 3], [2, 3]], [[0.5, 0.0], [0.5, 0.0]], dtype)
    for bad in outside:
        out = call_with(layer, [[2, bad], [bad, bad]], [[0.5, nan], [nan, nan]], dtype)
        assert torch.equal(out[0], alone[0])
        assert out[0].any()
        assert not out[1].any()


def test_a_batch_with_no_valid_id_gives_zeros(layer):
    assert not call_with(layer, [[-1] * 4] * 300, [[1.0] * 4] * 300).any()


def test_a_repeated_id_counts_each_time(layer):
    repeated, once = call_with(layer, [[3] * 4], [[0.25] * 4]), call_with(layer, [[3, -1, -1, -1]], [[1.0] * 4])
    assert worst_row_error(repeated, once) < 1e-3


def test_routing_weights_are_used_once_and_not_renormalised(layer):
    plain, scaled = (call_with(layer, [[1, 5, 0, 2]], [[0.25 * factor] * 4]) for factor in (1, 2.5))
    assert worst_row_error(scaled, 2.5 * plain.float()) < 2**-8


def test_a_weight_on_the_input_is_not_applied_again(backend):
    given = on(backend, arguments(SMALL))
    x, ids, _ = batch(Shape(256, 192, 8, 1), 5, backend)
    half = torch.full(ids.shape, 0.5, device=backend)
    out = run(Fp4Experts(**given, weight_on_input=True), x, ids, half)
    assert same_bits(out, Fp4Experts(**given)(x / 2, ids, 2 * half))


def test_all_tokens_to_the_last_expert(backend):
    shape = Shape(256, 192, 36, 4)
    x, ids, weights = batch(shape, 257, backend)
    check(arguments(shape), (x, torch.full_like(ids, 35), weights))


@pytest.mark.parametrize(
    ("experts", "top_k", "tokens"), [(1, 1, 3), (512, 10, 1), (1024, 16, 70), (512, 17, 1), (4096, 64, 9)]
)
def test_few_and_many_experts(backend, experts, top_k, tokens):
    shape = Shape(64, 64, experts, top_k)
    check(arguments(shape), batch(shape, tokens, backend))


def test_every_number_of_pairs_an_expert(backend):
    """Expert e gets 3 e + 1 pairs, which reaches each width of tile and each way of splitting into up to three."""
    shape = Shape(256, 192, 128, 1)
    ids = torch.arange(128, dtype=torch.int32).repeat_interleave(3 * torch.arange(128) + 1)
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))]
    x, _, weights = batch(shape, len(ids), backend)
    check(arguments(shape), (x, ids[:, None].to(backend), weights))


def test_padding_rows_of_nan_and_inf_leave_real_rows_alone(layer):
    x, ids, weights = batch(SMALL, 8, layer.device)
    x[5:] = 0
    clean = run(layer, x, ids, weights)
    x[5], x[6], x[7, ::2] = float("nan"), float("inf"), float("-inf")
    assert same_bits(layer(x, ids, weights)[:5], clean[:5])


def test_strided_inputs(layer):
    x, ids, weights = batch(SMALL, 6, layer.device)
    expected = layer(x, ids, weights)
    beside = torch.cat([x.new_full((6, 8), float("nan")), x, x.new_full((6, 8), float("nan"))], 1)
    unaligned = torch.cat([x[:, :1], x], 1)[:, 1:]
    for view in beside[:, 8:-8], unaligned, x.T.contiguous().T, x.repeat_interleave(2, 1)[:, ::2]:
        out = run(layer, view, ids.T.contiguous().T, weights.repeat_interleave(2, 1)[:, ::2])
        assert out.is_contiguous()
        assert same_bits(out, expected)
    shifted = [torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view(6, 4) for tensor in (ids, weights)]
    assert same_bits(layer(x, *shifted), expected)
    assert same_bits(layer(x[:1].expand(6, -1), ids, weights), layer(x[:1].repeat(6, 1), ids, weights))


def test_16_bit_routing_weights(backend):
    x, ids, weights = batch(SMALL, 6, backend)
    check(arguments(SMALL), (x, ids, weights.bfloat16()))


@pytest.mark.parametrize("seed", range(12))
def test_random_problems(target, seed):
    """Sizes, routing and the kernels chosen for them all vary."""
    choice = random.Random(seed)
    format, block = choice.choice([("nvfp4", 16), ("mxfp4", 32)])
    experts = choice.randint(1, 32)
    hidden, inner = (block * choice.randint(1, 40) for _ in range(2))
    shape = Shape(hidden, inner, experts, choice.randint(1, min(16, experts)), format)
    calls = [batch(shape, choice.randint(low, high), target, seed=seed) for low, high in ((1, 2), (3, 9), (10, 400))]
    check(arguments(shape, seed), *((x, ids - choice.randint(0, 2), weights) for x, ids, weights in calls))


def test_twenty_repeats_agree(target):
    shape = Shape(1024, 512, 16, 8)
    layer = Fp4Experts(**on(target, arguments(shape)))
    for tokens in (1, 4) if target == "cpu" else (1, 4, 257, 4096):
        call = batch(shape, tokens, target)
        first = layer(*call)
        assert all(same_bits(layer(*call), first) for _ in range(20))


@pytest.mark.parametrize("portable", [False, True])
def test_batch_invariance(target, portable):
    shape = Shape(1104, 336, 16, 8)
    x, ids, weights = batch(shape, 8192 if target == "cuda" else 257, target, torch.bfloat16)
    layer = check(arguments(shape), (x, ids, weights), batch_invariant=True, portable=portable)
    x = x.float() if target == "cpu" else x
    whole = layer(x, ids, weights)
    for tokens in 1, 2, 4, 17, 40, 100, 170, 257, 1000, 4096:
        for part in slice(0, tokens), slice(-tokens, None):
            assert same_bits(layer(x[part], ids[part], weights[part]), whole[part]), part


def test_a_long_batch_on_the_cpu():
    shape = Shape(32, 16, 4, 2)
    check(arguments(shape), batch(shape, 131_073, dtype=torch.float32))


@pytest.mark.gpu
@pytest.mark.parametrize("portable", [False, True])
def test_a_long_batch_needs_bounded_scratch_and_no_offset_wraps(portable):
    shape = Shape(2048, 128, 16, 8)
    call = batch(shape, 131_073, "cuda")
    layer = check(arguments(shape), call, portable=portable)

    def scratch(tokens):
        torch.cuda.reset_peak_memory_stats()
        out = layer(*(tensor[:tokens] for tensor in call))
        assert len(out) == tokens
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    assert scratch(131_073) <= 1.01 * scratch(8192)


@pytest.mark.gpu
def test_the_last_expert_of_a_stack_of_over_2_to_the_31_words():
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GB of free GPU memory")
    shape = Shape(4096, 2048, 1024, 1)
    two = random_weights(Shape(4096, 2048, 2, 1), "cuda").arguments()
    given = {name: two[name] for name in ("gate", "up", "down")}
    last = torch.arange(1024, device="cuda") // 1023
    stacks = {
        name: Fp4Tensor(one.codes[1:].expand(1024, -1, -1), one.scales[1:].expand(1024, -1, -1), one.global_scale[last])
        for name, one in given.items()
    }
    for portable in False, True:
        layer = Fp4Experts(**stacks, portable=portable)
        assert layer._up.weights.numel() > 2**31
        for tokens in (8192,) if portable else (1, 1024, 8192):
            x, ids, weights = batch(shape, tokens, "cuda")
            expected = reference.fp4_experts(x, torch.ones_like(ids), weights, **given)
            assert worst_row_error(run(layer, x, torch.full_like(ids, 1023), weights), expected) < TOLERANCES[x.dtype]
        del layer
