"""The ops around the experts as custom ops: opcheck, torch.compile, CUDA graphs, and their errors."""

import re

import pytest
import torch

from nibblemoe.ops.dense import dense_experts, fused_moe, grouped_matmul
from nibblemoe.ops.norm import fused_add_rms_norm, rms_norm
from nibblemoe.ops.permute import combine, expand, sort_by_expert
from nibblemoe.ops.rotary import rope
from nibblemoe.ops.routing import route
from nibblemoe.ops.swiglu import silu_and_mul
from tests.builders import same_bits
from tests.ops.views import placed, randn


def values(*shape, seed=0):
    return randn(*shape, dtype=torch.bfloat16, seed=seed)


def indices(*shape):
    return (torch.arange(torch.Size(shape).numel()) * 3 % 4).view(shape)


def op_calls(tokens):
    x, ids, weights, gains = values(tokens, 64), indices(tokens, 2), randn(tokens, 2), values(64)
    layer = values(4, 48, 64), values(4, 64, 24)
    rotation = values(tokens, 4, 16), values(tokens, 2, 16), indices(tokens), randn(9, 8), False, True, False
    return {
        "route": (randn(tokens, 4), randn(4), None, 2, "sigmoid", True, 2, 1, 2.5),
        "sort_by_expert": (ids, 4),
        "expand": (x, indices(2 * tokens), 2),
        "combine": (x, ids, weights),
        "grouped_matmul": (x, layer[0], torch.arange(5)),
        "dense_experts": (x, ids, weights, *layer, "silu", None),
        "silu_and_mul": (x, None),
        "silu_and_mul_into": (x, None, values(tokens, 32)),
        "rms_norm": (x, gains, 1e-6),
        "rms_norm_into": (x, gains, 1e-6, x),
        "fused_add_rms_norm": (x, x, gains, 1e-6),
        "fused_add_rms_norm_inplace": (x, x, gains, 1e-6),
        "rope": rotation,
        "rope_inplace": (rotation[0], None, *rotation[2:]),
    }


@pytest.mark.parametrize("name", op_calls(0))
def test_opcheck(device, name):
    for tokens in 0, 5:
        given = [
            placed(each, device, "transposed") if torch.is_tensor(each) else each for each in op_calls(tokens)[name]
        ]
        assert set(torch.library.opcheck(getattr(torch.ops.nibblemoe, name).default, given).values()) == {"SUCCESS"}


def block(x, positions, gains, cos_sin, gate_up, down):
    """Every op in every form, with no arithmetic that a compiler could round differently."""
    qkv, residual = fused_add_rms_norm(rms_norm(x, gains), x, gains)
    q, k, _ = qkv.view(-1, 4, 16).split([2, 1, 1], 1)
    rope(q, k, positions, cos_sin, inplace=True)
    fused_add_rms_norm(qkv, residual, gains, 1e-5, inplace=True)
    x = rope(residual.view(-1, 4, 16), None, positions, cos_sin, interleaved=True, inverse=True)[0].flatten(1)
    rms_norm(x, gains, out=x)
    ids, weights = route(qkv[:, :4], 2, scoring="sigmoid", bias=gains[:4], scale=2.5)
    order = sort_by_expert(ids, 4)
    rows = grouped_matmul(expand(x, order.row_to_pair, 2), gate_up, order.offsets)
    inner = silu_and_mul(rows, limit=10.0, out=torch.empty_like(rows[:, :24]))
    out = combine(grouped_matmul(inner, down, order.offsets), order.pair_to_row, weights)
    return out, silu_and_mul(qkv), fused_moe(x, qkv[:, :4], gate_up, down, 2, renormalize=False)


def block_inputs(tokens, device, seed=0):
    given = values(tokens, 64, seed=seed), indices(tokens) + seed, values(64), randn(9, 8)
    return [each.to(device) for each in (*given, values(4, 48, 64), values(4, 64, 24))]


def test_one_compiled_graph_serves_every_batch(device):
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for tokens in 5, 2, 7:
        given = block_inputs(tokens, device)
        given[2].requires_grad_()  # as a model's parameters do
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            assert all(map(same_bits, compiled(*given), block(*block_inputs(tokens, device))))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [5, 300])
def test_graph_replay_follows_new_inputs(tokens):
    static = block_inputs(tokens, "cuda")
    block(*static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = block(*static)
    for seed in 1, 2, 3:
        given = block_inputs(tokens, "cuda", seed)
        for target, source in zip(static, given, strict=True):
            target.copy_(source)
        graph.replay()
        assert all(map(same_bits, results, block(*given)))


X, GAINS, LOGITS, IDS, WEIGHTS = values(3, 64), values(64), randn(3, 8), indices(3, 2), randn(3, 2)
GATE_UP, DOWN, Q, TABLE = values(8, 48, 64), values(8, 64, 24), values(3, 4, 16), randn(9, 8)
MISTAKES = {
    "logits must be [T, E], got (8,)": lambda: route(LOGITS[0], 2),
    "logits must be a tensor, got list": lambda: route([[0.0]], 1),
    "top_k must be from 1 to the 8 experts that a token can choose, got 9": lambda: route(LOGITS, 9),
    "top_k must be from 1 to the 4 experts that a token can choose, got 5": lambda: route(LOGITS, 5, groups=2),
    "scoring must be one of softmax, sigmoid, sqrt_softplus, got 'tanh'": lambda: route(LOGITS, 2, scoring="tanh"),
    "groups must divide the 8 experts, got 3": lambda: route(LOGITS, 2, groups=3),
    "groups must be at most 4, since each ranks by its best two, got 8": lambda: route(LOGITS, 1, groups=8),
    "top_groups must be from 1 to groups, which is 2, got 3": lambda: route(LOGITS, 2, groups=2, top_groups=3),
    "scale must be a finite number, got nan": lambda: route(LOGITS, 2, scale=torch.nan),
    "bias must be [8], got (64,)": lambda: route(LOGITS, 2, bias=GAINS),
    "bias must be on cpu like logits, got meta": lambda: route(LOGITS, 2, bias=LOGITS[0].to("meta")),
    "ids must be [3, 4], got (3, 2)": lambda: route(LOGITS, 4, ids=IDS),
    "topk_ids must be int32 or int64, got torch.float32": lambda: sort_by_expert(WEIGHTS, 8),
    "num_experts must be at least 1, got 0": lambda: sort_by_expert(IDS, 0),
    "row_to_pair must be [M], got (3, 2)": lambda: expand(X, IDS, 2),
    "top_k must be at least 1, got 0": lambda: expand(X, IDS[0], 0),
    "topk_weights must be [3, 2], got (3, 8)": lambda: combine(X, IDS, LOGITS),
    "weight must be [E, N, 64], got (8, 64, 24)": lambda: grouped_matmul(X, DOWN, indices(9)),
    "offsets must be [9], got (8,)": lambda: grouped_matmul(X, GATE_UP, indices(8)),
    "gate_up must be [8, 48, 64], got (8, 64, 48)": lambda: fused_moe(X, LOGITS, GATE_UP.mT, DOWN, 2),
    "down must be bfloat16, got torch.float16": lambda: fused_moe(X, LOGITS, GATE_UP, DOWN.half(), 2),
    "router_logits must be [3, 8], got (3, 2)": lambda: fused_moe(X, WEIGHTS, GATE_UP, DOWN, 2),
    "topk_ids must be [3, k], got (2, 2)": lambda: dense_experts(X, IDS[:2], WEIGHTS[:2], GATE_UP, DOWN),
    "activation must be one of": lambda: dense_experts(X, IDS, WEIGHTS, GATE_UP, DOWN, "tanh"),
    "x must be [..., 2 I] with I at least 1, got (3, 63)": lambda: silu_and_mul(X[:, 1:]),
    "out must be [3, 32], got (3, 64)": lambda: silu_and_mul(X, out=X),
    "limit must be a positive number or None, got -1.0": lambda: silu_and_mul(X, limit=-1),
    "weight must be [64], got (8,)": lambda: rms_norm(X, GAINS[:8]),
    "x must be float32, bfloat16 or float16, got torch.float64": lambda: rms_norm(X.double(), GAINS),
    "eps must be a finite number of at least 0, got -1.0": lambda: rms_norm(X, GAINS, -1),
    "out must be on cpu like x, got meta": lambda: rms_norm(X, GAINS, out=X.to("meta")),
    "out is written, so it must not be an expanded view": lambda: rms_norm(X, GAINS, out=GAINS.expand(3, 64)),
    "residual must be bfloat16, got torch.float32": lambda: fused_add_rms_norm(X, X.float(), GAINS),
    "q must be [3, heads, D], got (3, 64)": lambda: rope(X, None, indices(3), TABLE),
    "k must be bfloat16, got torch.float16": lambda: rope(Q, Q.half(), indices(3), TABLE),
    "k must have heads of at least R = 8, got 6": lambda: rope(Q, Q[..., :6], indices(3), TABLE),
    "cos_sin must be [P, R], not empty and with R even, got (9, 7)": lambda: rope(Q, Q, indices(3), TABLE[:, 1:]),
    "k must be None or another tensor than q": lambda: rope(Q, Q, indices(3), TABLE, inplace=True),
    "positions must be int32 or int64, got torch.float32": lambda: rope(Q, Q, randn(3), TABLE),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_errors_give_the_argument_what_was_expected_and_what_came(message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        MISTAKES[message]()
