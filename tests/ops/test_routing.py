"""`route` against transformers' own routers, and its rules for ties and for logits that are not numbers."""

import math
from types import SimpleNamespace

import pytest
import torch

from nibblemoe.ops.routing import route
from nibblemoe.reference import routing as reference
from tests.ops.views import LAYOUTS, placed, randn, repeated

TOKENS = 64
V3 = {"scoring": "sigmoid", "bias": True, "scale": 2.5}
ROUTERS = {
    "qwen3": ("qwen3_moe", "Qwen3MoeTopKRouter", 128, 8, {"renormalize": False}),
    "qwen3-next": ("qwen3_moe", "Qwen3MoeTopKRouter", 512, 10, {}),
    "gpt-oss": ("gpt_oss", "GptOssTopKRouter", 32, 4, {}),
    "deepseek-v3": ("deepseek_v3", "DeepseekV3TopkRouter", 256, 8, V3 | {"groups": 8, "top_groups": 4}),
    "odd groups": ("deepseek_v3", "DeepseekV3TopkRouter", 35, 5, V3 | {"groups": 5, "top_groups": 2}),
    "glm": ("deepseek_v3", "DeepseekV3TopkRouter", 160, 8, V3 | {"renormalize": False}),
    "deepseek-v4": ("deepseek_v4", "DeepseekV4TopKRouter", 384, 6, V3 | {"scoring": "sqrt_softplus"}),
}


def their_router(family, name, experts, top_k, rule):
    """One whose input is its logits."""
    config = SimpleNamespace(
        num_experts=experts, num_local_experts=experts, hidden_size=experts, num_experts_per_tok=top_k,
        norm_topk_prob=rule.get("renormalize", True), routed_scaling_factor=rule.get("scale"),
        n_group=rule.get("groups", 1), topk_group=rule.get("top_groups", 1), scoring_func="sqrtsoftplus", vocab_size=9,
    )  # fmt: skip
    router = getattr(pytest.importorskip(f"transformers.models.{family}.modeling_{family}"), name)(config)
    router.weight.data = torch.eye(experts)
    router.e_score_correction_bias = 0.1 * randn(experts)
    return router.requires_grad_(False)


def spread(ids, weights, experts):
    return weights.new_zeros(len(ids), experts).scatter_add(1, ids.long(), weights)


def assert_same_routing(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ROUTERS)
def test_agrees_with_transformers(device, name):
    *_, experts, top_k, rule = ROUTERS[name]
    router, logits = their_router(*ROUTERS[name]), 2 * randn(TOKENS, experts)
    rule = rule | {"bias": router.e_score_correction_bias.to(device) if "bias" in rule else None}
    ids, weights = repeated(route, logits.to(device), top_k, **rule)
    assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
    _, their_weights, their_ids = router(logits)
    assert_same_routing(spread(ids, weights, experts), spread(their_ids, their_weights, experts))


def test_llama4_ranks_logits_whose_sigmoids_are_equal(device):
    router, logits = their_router("llama4", "Llama4Router", 16, 1, {}), 30 * randn(TOKENS, 16)
    ids, weights = repeated(route, logits.to(device), 1, scoring="sigmoid", renormalize=False)
    assert_same_routing(spread(ids, weights, 16), router(logits)[0])


def test_given_ids_are_weighed_as_by_a_hash_router(device):
    router = their_router("deepseek_v4", "DeepseekV4HashRouter", 24, 3, {"scale": 1.5})
    router.tid2eid, logits = torch.arange(27).view(9, 3) * 5 % 24, 12 * randn(9, 24)
    _, their_weights, given = router(logits, torch.arange(9))
    given[0] = torch.tensor([24, 2**32 + 1, 7])
    ids, weights = repeated(route, logits.to(device), 3, scoring="sqrt_softplus", scale=1.5, ids=given.to(device))
    assert_same_routing((ids[1:].long(), weights[1:]), (given[1:], their_weights[1:]))
    assert ids[0].tolist() == [-1, -1, 7]
    assert weights[0].tolist() == pytest.approx([0, 0, 1.5])


def ranked(keys):
    return sorted(range(len(keys)), key=lambda index: (0, 0) if math.isnan(keys[index]) else (1, -keys[index]))


def awkward_logits(experts):
    """Rows of one value, then rows drawn from ever more kinds of value."""
    values = torch.tensor([0.0, -0.0, -1.5, 2.0, -torch.inf, torch.inf, torch.nan, -torch.nan])
    generator = torch.Generator().manual_seed(experts)
    picks = [torch.randint(kinds, (4, experts), generator=generator) for kinds in range(2, 9)]
    return torch.cat((values[:, None].expand(-1, experts), values[torch.cat(picks)]))


@pytest.mark.parametrize(
    ("experts", "top_k", "dtype"),
    [(1, 1, torch.float32), (7, 7, torch.float16), (256, 8, torch.bfloat16), (1500, 33, torch.float32)],
)
def test_ties_go_to_the_lower_id_and_nan_ranks_first(device, experts, top_k, dtype):
    logits = awkward_logits(experts).to(dtype)
    ids, weights = repeated(route, logits.to(device), top_k)
    assert ids.tolist() == [ranked(row)[:top_k] for row in logits.tolist()]
    assert_same_routing(weights, logits.double().gather(1, ids.long()).softmax(1).float())


SCORES = {
    "softmax": lambda logits: logits.exp() / logits.exp().sum(1, keepdim=True),
    "sigmoid": lambda logits: 1 / (1 + (-logits).exp()),
    "sqrt_softplus": lambda logits: logits.exp().log1p().sqrt(),
}


@pytest.mark.parametrize("scoring", SCORES)
def test_grouped_ids_are_valid_and_distinct_whatever_the_logits(device, scoring):
    logits = awkward_logits(18)
    rule = {"scoring": scoring, "groups": 3, "top_groups": 2}
    for bias in torch.full((18,), -5.0), torch.full((18,), -torch.inf):
        ids, weights = repeated(route, logits.to(device), 12, bias=bias.to(device), **rule)
        assert all(len(set(row)) == 12 and set(row) <= set(range(18)) for row in ids.tolist())
        assert all(len(set(row)) == 2 for row in (ids // 6).tolist())
        assert ids[0].tolist() == list(range(12))
        chosen = SCORES[scoring](logits.double()).gather(1, ids.long())
        assert_same_routing(weights, (chosen / (chosen.sum(1, keepdim=True) + 1e-20)).float())


@pytest.mark.gpu
@pytest.mark.parametrize("scoring", ["sigmoid", "sqrt_softplus"])
def test_scores_rank_with_the_very_bits_of_pytorchs(scoring):
    """The bias cancels PyTorch's scores, so all keys tie unless one of ours is off in the last place."""
    for seed, size in enumerate([0.1, 1, 1, 4, 15]):
        logits = size * randn(1, 512, seed=seed).cuda()
        ids, _ = repeated(route, logits, 512, scoring=scoring, bias=-reference.SCORINGS[scoring](logits[0]))
        assert ids.tolist() == [list(range(512))]


@pytest.mark.gpu
def test_groups_that_tie_but_for_rounding_rank_as_in_the_reference():
    logits, bias = (8 * randn(4096, 256)).round().cuda() / 8, torch.arange(256, device="cuda") % 5 * 0.013
    rule = {"scoring": "sigmoid", "bias": bias, "groups": 8, "top_groups": 4}
    ids, weights = reference.route(logits, 8, **rule)
    assert_same_routing(repeated(route, logits, 8, **rule), (ids.cpu(), weights.cpu()))


def test_a_group_ranks_by_its_best_two(device):
    logits = torch.tensor([[9.0, -9, -9, 1, 1, -9], [1, 1, -9, 1, 1, 0]], device=device)
    assert route(logits, 2, scoring="sigmoid", groups=2, top_groups=1).topk_ids.tolist() == [[3, 4], [0, 1]]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tokens", [0, 5])
def test_views_and_no_tokens(device, layout, tokens):
    logits, bias = randn(tokens, 60), 0.01 * randn(60)
    ours = repeated(route, placed(logits, device, layout), 4, bias=placed(bias, device, layout))
    scores = logits.double().softmax(1)
    ids = (scores + bias).topk(4).indices
    assert_same_routing(ours, (ids.int(), logits.gather(1, ids).softmax(1)))
