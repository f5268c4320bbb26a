import random

import pytest

from nibblemoe.formats.activation import Activation
from nibblemoe.kernels.layouts.records import GROUP_ROWS, padded
from nibblemoe.kernels.spec import LayerSpec
from nibblemoe.kernels.tuning import fp4 as plan


def layer_of(experts, hidden, inner, gated=True, **options):
    return LayerSpec(
        "nvfp4", experts, hidden, inner, gated, Activation.checked("silu", None, None, gated=gated), **options
    )


def random_layers(count):
    rng = random.Random(0)
    for _ in range(count):
        experts, hidden, inner = (round(2 ** rng.uniform(0, 10)) for _ in range(3))
        options = {"precision": rng.choice(["w4a16", "w4a8"]), "batch_invariant": rng.random() < 0.2}
        yield layer_of(experts, 16 * hidden, 16 * inner, rng.random() < 0.7, **options), rng.randint(1, 16)


@pytest.mark.parametrize(("arch", "largest"), [(90, plan.Wgmma), (80, plan.Mma), (120, plan.Mma)])
def test_the_regimes_follow_the_batch(arch, largest):
    chosen = [plan.choose(layer_of(128, 2048, 768), tokens, 8, arch, False) for tokens in (1, 64, 4096)]
    assert list(map(type, chosen)) == [plan.Direct, plan.Gemv, largest]


def test_a_long_stream_is_always_split_among_warps():
    """If 7 of 8 ids belong to other ranks, one warp a row group would leave most of the GPU idle."""
    assert all(plan.gemv(layer_of(48, 7168, 3072), tokens, 6).up.split_k > 1 for tokens in range(1, 81))


def test_a_share_of_the_experts_is_planned_by_the_pairs_that_reach_it():
    whole, share = layer_of(128, 2048, 768), layer_of(16, 2048, 768, total_experts=128)
    for tokens in 64, 150, 200, 1000, 1100:
        assert plan.choose(share, tokens, 8, 90, False).tiling == plan.choose(whole, tokens, 8, 90, False).tiling


def test_a_small_share_of_large_experts_sorts_out_the_foreign_pairs():
    assert isinstance(plan.choose(layer_of(6, 7168, 3072, total_experts=384), 16, 6, 90, False), plan.Gemv)


def test_any_layer_has_few_plans_and_warmup_meets_them_all():
    for layer, top_k in random_layers(100):
        last = plan.largest_threshold(layer, top_k)
        plans = {plan.choose(layer, tokens, top_k, 90, False) for tokens in range(1, last + 1)}
        assert len(plans) <= 16
        assert {plan.choose(layer, tokens, top_k, 90, False) for tokens in (last + 1, 3 * last, 1 << 20)} <= plans


def test_any_plan_fits_its_layer():
    for layer, top_k in random_layers(300):
        for tokens in 1, 2, 3, 5, 9, 20, 50, 150, 500, 3000:
            chosen = plan.choose(layer, tokens, top_k, 90, False)
            assert getattr(chosen, "fp8", False) == plan.uses_fp8(layer, tokens, top_k)
            assert isinstance(chosen, plan.Wgmma) or not layer.batch_invariant
            if isinstance(chosen, plan.Direct):
                assert chosen.down.split_k << (top_k - 1).bit_length() <= 16
            elif isinstance(chosen, plan.Gemv):
                assert chosen.up.width == chosen.down.width
                assert layer.up.matrices * padded(layer.inner) % (GROUP_ROWS * chosen.up.groups) == 0
                assert padded(layer.hidden) % (GROUP_ROWS * chosen.down.groups) == 0
