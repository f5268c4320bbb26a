"""`ixformer.functions` and the bridges, in float16 against float64."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from nibblemoe.compat import corex_moe_topk_softmax, ix_attn_bridge, ix_full_bridge, ix_moe_bridge
from nibblemoe.compat.ixformer import functions
from nibblemoe.reference.attention import paged_attention
from tests import oracle
from tests.builders import same_bits
from tests.oracle import error
from tests.paged import paged_batch

ROUNDED = 5e-4  # one rounding to float16 costs 2e-4


@pytest.fixture
def randn(device):
    return partial(oracle.randn, device=device, dtype=torch.float16)


def swiglu(x):
    gate, up = x.double().chunk(2, -1)
    return gate * gate.sigmoid() * up


def normed(x, weight, eps):
    return x.double() * (x.double().square().mean(-1, keepdim=True) + eps).rsqrt() * weight


@pytest.mark.parametrize("module", [functions, ix_full_bridge, ix_moe_bridge])
def test_silu_and_mul_with_and_without_an_output(randn, module):
    x, out = randn(4, 256), randn(4, 128)
    module.silu_and_mul(x, out)
    assert error(out, swiglu(x)) < ROUNDED
    assert same_bits(module.silu_and_mul(x), out)


def test_rms_norm_in_both_orders(randn):
    x, weight, first, second = randn(4, 2048), randn(2048), randn(4, 2048), randn(4, 2048)
    functions.rms_norm(x, weight, first, 0.1)
    ix_full_bridge.rms_norm(second, x, weight, 0.1)
    assert error(first, normed(x, weight, 0.1)) < ROUNDED
    assert same_bits(second, first)


@pytest.mark.parametrize("module", [functions, ix_full_bridge])
def test_the_fused_norms(randn, module):
    x, residual, weight = randn(4, 2048), randn(4, 2048), randn(2048)
    total = x.double() + residual
    fresh = ix_attn_bridge.residual_rms_norm(x, residual, weight, 0.1)
    module.fused_add_rms_norm(x, residual, weight, 0.1)
    assert error(residual, total) < ROUNDED
    assert error(x, normed(total, weight, 0.1)) < ROUNDED
    assert all(map(same_bits, fresh, (x, residual)))


@pytest.mark.parametrize("is_neox", [True, False])
def test_rope_turns_the_start_of_each_head_of_a_fused_projection(device, randn, is_neox):
    fused, angles, positions = randn(8, 10 * 256), 6 * torch.rand(40, 32), torch.randint(40, (8,))
    expected = fused.cpu().double().view(8, 10, 256)
    a, b = (slice(32), slice(32, 64)) if is_neox else (slice(0, 64, 2), slice(1, 64, 2))
    turned = torch.complex(expected[:, :8, a], expected[:, :8, b]) * torch.polar(
        torch.ones(()), angles[positions, None]
    )
    expected[:, :8, a], expected[:, :8, b] = turned.real, turned.imag

    q, k, _ = fused.split([6 * 256, 2 * 256, 2 * 256], 1)
    cache = torch.cat([angles.cos(), angles.sin()], 1).to(device)
    functions.vllm_rotary_embedding_neox(positions.to(device), q, k, 256, cache, is_neox)
    assert error(fused.view(8, 10, 256)[:, :8, :64], expected[:, :8, :64]) < ROUNDED
    assert torch.equal(fused.view(8, 10, 256)[..., 64:].cpu().double(), expected[..., 64:])
    assert torch.equal(fused.view(8, 10, 256)[:, 8:].cpu().double(), expected[:, 8:])


def top(logits, k, renormalize):
    weights, ids = logits.double().softmax(1).topk(k)
    return weights / weights.sum(1, keepdim=True) if renormalize else weights, ids


@pytest.mark.parametrize("router", [corex_moe_topk_softmax.moe_topk_softmax, ix_moe_bridge.topk_softmax])
@pytest.mark.parametrize("renormalize", [True, False])
def test_routers_give_weights_then_ids(randn, router, renormalize):
    logits = randn(8, 256, dtype=torch.float32)
    (weights, ids), expected = router(logits, 8, renormalize), top(logits, 8, renormalize)
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)
    assert torch.equal(ids.long(), expected[1])
    assert error(weights, expected[0]) < 1e-6


def test_the_sort_is_stable_and_its_running_sum_has_no_leading_zero(device):
    ids = torch.randint(20, (64,), dtype=torch.int32).to(device)
    results = ix_moe_bridge.moe_gen_idx(ids, 256)
    order, sizes = ids.argsort(stable=True), ids.bincount(minlength=256)
    expected = order.argsort().int(), order.int(), sizes.int(), sizes.cumsum(0)
    assert len(results) == 4
    assert all(map(same_bits, results, expected))


@pytest.mark.parametrize("renormalize", [True, False])
def test_the_mixture_whole_and_in_steps(randn, compile_whole, renormalize):
    x, logits = randn(6, 256), randn(6, 32, dtype=torch.float32)
    w13, w2 = randn(32, 256, 256, std=0.06), randn(32, 256, 128, std=0.1)
    weights, ids = top(logits, 4, renormalize)
    inner = swiglu(torch.einsum("tjnh,th->tjn", w13[ids].double(), x.double()))
    expected = torch.einsum("tjhi,tji,tj->th", w2[ids].double(), inner, weights)

    def steps(x):
        weights, ids = ix_moe_bridge.topk_softmax(logits, 4, renormalize)
        slot_to_row, row_to_slot, sizes, _ = ix_moe_bridge.moe_gen_idx(ids.flatten(), 32)
        rows = ix_moe_bridge.moe_expand_input(x, slot_to_row, row_to_slot, 4)
        rows = ix_moe_bridge.silu_and_mul(ix_moe_bridge.group_gemm(rows, w13, sizes, 256))
        return ix_moe_bridge.moe_combine_result(ix_moe_bridge.group_gemm(rows, w2, sizes, 256)[slot_to_row], weights)

    def both(x):
        return steps(x), ix_moe_bridge.fused_moe_forward(x, logits, w13, w2, 4, 32, renormalize)

    assert error(both(x)[0], expected) < 2 * ROUNDED
    assert error(both(x)[1], expected) < 4e-3  # between its products it may hold bfloat16, for the range
    assert all(map(same_bits, compile_whole(both)(x), both(x)))


@pytest.mark.parametrize(("causal", "left", "right"), [(True, -1, -1), (True, 30, -1), (False, -1, 4)])
def test_prefill_takes_running_sums_of_lengths(device, causal, left, right):
    call = paged_batch([150, 33, 70], [100, 33, 1], dtype=torch.float16, device=device)
    out, cu_seq_k = torch.empty_like(call.query), call.seq_lens.new_tensor([0, 150, 183, 253])
    tensors = *call[:3], out, call.block_tables, call.query_offsets, cu_seq_k
    assert ix_attn_bridge.prefill_attention(*tensors, 100, 150, 0.05, causal, left, right) is out
    sides = {name: side for name, side in [("window_left", left), ("window_right", right)] if side >= 0}
    assert error(out, paged_attention(*call, scale=0.05, causal=causal, **sides)) < ROUNDED


def test_decode(device):
    call = paged_batch([150, 33, 1], dtype=torch.float16, device=device)
    out = torch.empty_like(call.query)
    assert ix_attn_bridge.decode_attention(out, *call[:3], 2, 0.05, *call[3:5], 16, 150) is out
    assert error(out, paged_attention(*call, scale=0.05)) < ROUNDED
    with pytest.raises(ValueError, match="block_size must be 16, as in key_cache, got 32"):
        ix_attn_bridge.decode_attention(out, *call[:3], 2, 0.05, *call[3:5], 32, 150)
    with pytest.raises(ValueError, match=r"output must be \[3, 8, 128\], got \(2, 8, 128\)"):
        ix_attn_bridge.decode_attention(out[:2], *call[:3], 2, 0.05, *call[3:5], 16, 150)


def test_the_dense_layers(randn):
    x, weight, bias = randn(2, 3, 64), randn(48, 64, std=0.2), randn(48)
    product = x.double() @ weight.double().T
    assert error(ix_full_bridge.linear(x, weight, bias), product + bias) < ROUNDED
    activations = [torch.clone, functional.silu, functional.gelu, partial(functional.gelu, approximate="tanh")]
    for code, activation in enumerate(activations):
        assert same_bits(ix_attn_bridge.linear(x, weight, code), activation(ix_full_bridge.linear(x, weight)))


def test_errors_use_the_adapters_names(device, randn):
    x, w13, w2 = randn(4, 64), randn(8, 64, 64), randn(8, 64, 32)
    logits, sizes = randn(4, 8, dtype=torch.float32), torch.zeros(8, dtype=torch.int32, device=device)
    for call, kind, message in [
        (lambda: ix_moe_bridge.topk_softmax(logits[0], 2), ValueError, r"gating must be \[T, E\], got \(8,\)"),
        (lambda: ix_moe_bridge.moe_gen_idx(x, 8), TypeError, "expert_id must be int32 or int64, got torch.float16"),
        (lambda: ix_moe_bridge.group_gemm(x, w13, sizes, 32), ValueError, "output_n must be 64, .* got 32"),
        (lambda: ix_moe_bridge.fused_moe_forward(x, logits, w13, w2, 2, 9), ValueError, "num_experts must be 8"),
        (lambda: ix_moe_bridge.fused_moe_forward(x, logits, w13, w2.float(), 2, 8), TypeError, "w2 must be float16"),
        (lambda: ix_moe_bridge.moe_combine_result(x, logits), ValueError, r"input must be \[32, H\], got \(4, 64\)"),
        (lambda: ix_full_bridge.linear(x, w2[0]), ValueError, r"input must be \[4, 32\], got \(4, 64\)"),
        (lambda: ix_attn_bridge.linear(x, w13[0], 4), ValueError, "act_type must be 0, 1, 2 or 3, got 4"),
        (
            lambda: functions.vllm_rotary_embedding_neox(sizes[:4], x, x, 48, x),
            ValueError,
            r"q must be \[4, heads \* 48\]",
        ),
    ]:
        with pytest.raises(kind, match=message):
            call()
