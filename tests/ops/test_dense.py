"""The grouped product and the 16-bit experts against float64 and against transformers."""

from types import SimpleNamespace

import pytest
import torch

from nibblemoe.measure.error import worst_row_error
from nibblemoe.ops.dense import dense_experts, fused_moe, grouped_matmul
from nibblemoe.ops.permute import combine, expand, sort_by_expert
from nibblemoe.ops.routing import route
from nibblemoe.ops.swiglu import silu_and_mul
from nibblemoe.reference import dense as reference
from tests.ops.views import assert_rounded_once, placed, randn, repeated

TOLERANCES = {torch.bfloat16: 6e-3, torch.float16: 1e-3}  # of the worst row, after three roundings


def exact_product(rows, weight, counts, start=0):
    out = torch.zeros(len(rows), weight.shape[1], dtype=torch.float64)
    experts = torch.repeat_interleave(torch.tensor(counts))
    for expert, matrix in enumerate(weight):
        chosen = start + (experts == expert).nonzero()[:, 0]
        out[chosen] = rows[chosen].double() @ matrix.double().T
    return out


def stacks(experts, hidden, inner, dtype):
    gate_up, down = randn(experts, 2 * inner, hidden) / hidden**0.5, randn(experts, hidden, inner) / inner**0.5
    return gate_up.to(dtype), down.to(dtype)


def exact_layer(x, ids, weights, gate_up, down, function=lambda gate, up: gate.sigmoid() * gate * up):
    """Every expert on every token, then each token's share of each."""
    gate, up = torch.einsum("th,enh->etn", x.double(), gate_up.double()).chunk(2, -1)
    shares = torch.stack([weights.double().where(ids == expert, 0).sum(1) for expert in range(len(down))])
    return (function(gate, up) @ down.double().mT * shares[:, :, None]).sum(0)


@pytest.mark.parametrize(
    ("counts", "n", "k", "dtype", "layout"),
    [
        ([1, 0, 17, 3, *[0] * 10], 72, 2056, torch.float16, "contiguous"),
        ([33, 0, 65, 2, 31], 264, 328, torch.bfloat16, "sliced"),
        ([33, 0, 130, 2, 65], 264, 328, torch.float16, "contiguous"),
        ([129, 0, 160, 161, 192, 193, 256, 600, 1], 520, 1032, torch.bfloat16, "contiguous"),
        ([1300, 0, 2700, 1280], 520, 72, torch.bfloat16, "contiguous"),
        ([300, 140], 77, 33, torch.float16, "shifted"),
        ([4, 5], 40, 72, torch.bfloat16, "transposed"),
    ],
)
def test_product_rounds_once_and_zeroes_rows_of_no_expert(device, counts, n, k, dtype, layout):
    rows, weight = randn(sum(counts) + 5, k, dtype=dtype), randn(len(counts), n, k, dtype=dtype)
    rows[:2] = rows[-3:] = torch.nan
    offsets = torch.tensor([2, *counts]).cumsum(0)
    out = repeated(grouped_matmul, *(placed(value, device, layout) for value in (rows, weight, offsets)))
    assert_rounded_once(out, exact_product(rows, weight, counts, start=2), dtype, slack=k * 1e-6)


def test_product_takes_weights_stored_with_k_first(device):
    rows, weight = randn(300, 72, dtype=torch.bfloat16), randn(2, 72, 136, dtype=torch.bfloat16).mT
    out = repeated(grouped_matmul, rows.to(device), weight.to(device), torch.tensor([0, 140, 300], device=device))
    assert_rounded_once(out, exact_product(rows, weight, [140, 160]), rows.dtype, slack=1e-4)


def test_offsets_that_fall_or_leave_the_rows_are_clamped(device):
    rows, weight = randn(9, 72, dtype=torch.bfloat16), randn(4, 40, 72, dtype=torch.bfloat16)
    offsets = torch.tensor([-5, 4, 1, 6, 2**32 + 1])
    out = repeated(grouped_matmul, *(value.to(device) for value in (rows, weight, offsets)))
    assert_rounded_once(out, exact_product(rows, weight, [4, 0, 2, 3]), rows.dtype, slack=1e-4)
    assert grouped_matmul(*(value.to(device) for value in (rows[:0], weight, offsets))).shape == (0, 40)


@pytest.mark.parametrize(
    ("tokens", "hidden", "inner", "dtype", "layout"),
    [
        *((tokens, 328, 136, torch.bfloat16, "contiguous") for tokens in (0, 1, 40, 120, 700)),
        (4, 2048, 128, torch.float16, "sliced"),
        (300, 200, 1096, torch.float16, "transposed"),
        (5, 99, 35, torch.bfloat16, "shifted"),
    ],
)
def test_layer_with_repeated_ids_and_ids_outside(device, tokens, hidden, inner, dtype, layout):
    ids = torch.randint(-1, 7, (tokens, 3), generator=torch.Generator().manual_seed(1))
    ids[1:2] = torch.tensor([-1, 6, 2**32 + 1])
    x, weights = randn(tokens, hidden, dtype=dtype), (1 + randn(tokens, 3).abs()).where(ids >= 0, torch.nan)
    layer = stacks(6, hidden, inner, dtype)
    call = [placed(value, device, layout) for value in (x, ids, weights)]
    out = repeated(dense_experts, *call, *(stack.to(device) for stack in layer))
    assert out.dtype == dtype
    assert worst_row_error(out, exact_layer(x, ids, weights, *layer)) < TOLERANCES[dtype]


@pytest.mark.parametrize(
    ("activation", "limit", "function"),
    [
        ("gelu", None, lambda gate, up: gate * (1 + torch.erf(gate / 2**0.5)) / 2 * up),
        ("swiglu_oai", 0.5, lambda g, u: (g := g.clamp(max=0.5)) * (1.702 * g).sigmoid() * (u.clamp(-0.5, 0.5) + 1)),
    ],
)
def test_activations_and_routing_keywords(device, activation, limit, function):
    x, logits, layer = randn(5, 328, dtype=torch.bfloat16), randn(5, 6), stacks(6, 328, 136, torch.bfloat16)
    top = logits.topk(3)
    exact = exact_layer(x, top.indices, 2.5 * top.values.sigmoid(), *layer, function)
    for moe in fused_moe, reference.fused_moe:
        given = (value.to(device) for value in (x, logits, *layer))
        out = moe(*given, 3, activation, limit=limit, scoring="sigmoid", renormalize=False, scale=2.5)
        assert worst_row_error(out.cpu(), exact) < TOLERANCES[x.dtype]


def test_fused_and_step_by_step_agree_with_transformers(device):
    qwen = pytest.importorskip("transformers.models.qwen3_moe.modeling_qwen3_moe")
    config = SimpleNamespace(
        num_experts=16, num_experts_per_tok=4, norm_topk_prob=True, hidden_size=64, moe_intermediate_size=32,
        hidden_act="silu", _experts_implementation="eager",
    )  # fmt: skip
    block, x = qwen.Qwen3MoeSparseMoeBlock(config).requires_grad_(False), randn(9, 64, dtype=torch.float16)
    layer = stacks(16, 64, 32, x.dtype)
    block.gate.weight.data = randn(16, 64) / 8
    block.experts.gate_up_proj.data, block.experts.down_proj.data = (stack.float() for stack in layer)
    theirs = block(x.float()[None])[0]

    x, logits, gate_up, down = (value.to(device) for value in (x, x.float() @ block.gate.weight.T, *layer))
    assert worst_row_error(repeated(fused_moe, x, logits, gate_up, down, 4), theirs) < TOLERANCES[x.dtype]
    ids, weights = route(logits, 4)
    order = sort_by_expert(ids, 16)
    inner = silu_and_mul(grouped_matmul(expand(x, order.row_to_pair, 4), gate_up, order.offsets))
    out = combine(grouped_matmul(inner, down, order.offsets), order.pair_to_row, weights)
    assert worst_row_error(out.cpu(), theirs) < TOLERANCES[x.dtype]


def test_float16_activations_do_not_overflow_and_rows_stay_apart(device):
    x = torch.tensor([300, 0, torch.nan, 0.01], dtype=torch.float16)[:, None].repeat(1, 64)
    gate_up, down = torch.eye(64).repeat(2, 1)[None].half(), torch.eye(64)[None].half() / 256
    call = x, torch.zeros(4, 1, dtype=torch.int32), torch.tensor([[1.0], [1], [1], [1000]]), gate_up, down
    out = repeated(dense_experts, *(value.to(device) for value in call))
    assert out[0, 0] == 351.5
    assert out[2].isnan().all()
    assert worst_row_error(out[[0, 1, 3]], exact_layer(*call)[[0, 1, 3]]) < TOLERANCES[x.dtype]


@pytest.mark.gpu
def test_a_batch_in_several_parts_and_offsets_past_32_bits():
    """More than 2^31 weights, routed to the last experts, and more than 2^31 values in a product's input."""
    gate_up, down = (
        torch.empty(1030, *shape, dtype=torch.bfloat16, device="cuda") for shape in ((1024, 2048), (2048, 512))
    )
    gate_up[-2:], down[-2:] = stacks(2, 2048, 512, torch.bfloat16)
    x = torch.randn(2**20 + 3, 2048, dtype=torch.bfloat16, device="cuda")
    ids, weights = torch.randint(1028, 1030, (70000, 2), device="cuda"), 0.1 + torch.rand(70000, 2, device="cuda")
    call = x[:70000], ids, weights, gate_up, down
    assert worst_row_error(dense_experts(*call), reference.dense_experts(*call)) < 8e-3
    out = grouped_matmul(x, gate_up[-1:], torch.tensor([0, len(x)], device="cuda"))
    assert worst_row_error(out[-300:], x[-300:].float() @ gate_up[-1].float().T) < 3e-3
