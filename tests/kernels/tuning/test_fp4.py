import random

import pytest

from nibblemoe.formats.activation import Activation
from nibblemoe.kernels.layouts.records import GROUP_ROWS, padded
from nibblemoe.kernels.spec import LayerSpec
from nibblemoe.kernels.tuning import fp4 as rules
from nibblemoe.kernels.tuning import plans
from nibblemoe.kernels.tuning.device import GPUS, H100, gpu_for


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


@pytest.mark.parametrize(("arch", "largest"), [(90, plans.Wgmma), (80, plans.Mma), (120, plans.Mma)])
def test_the_regimes_follow_the_batch(arch, largest):
    chosen = [rules.experts(layer_of(128, 2048, 768), tokens, 8, GPUS[arch], False) for tokens in (1, 48, 4096)]
    assert list(map(type, chosen)) == [plans.Direct, plans.Gemv, largest]


def test_only_wgmma_takes_over_from_the_gemv_at_four_pairs_an_expert():
    layer = layer_of(128, 2048, 768)
    assert rules.experts(layer, 64, 8, H100, False) == rules.NARROW_WGMMA
    for other, gpu in (layer, GPUS[80]), (layer_of(128, 2048, 768, portable=True), H100):
        assert isinstance(rules.experts(other, 64, 8, gpu, False), plans.Gemv)


@pytest.mark.parametrize(("name", "gated", "width"), [("silu", True, 192), ("silu", False, 160), ("gelu", True, 160)])
def test_the_widest_fp8_tile_is_kept_for_short_activations(name, gated, width):
    activation = Activation.checked(name, None, None, gated=gated)
    layer = LayerSpec("nvfp4", 128, 2048, 768, gated, activation, precision="w4a8")
    assert rules.experts(layer, 8192, 8, H100, False).tiling.width == width


def test_a_long_stream_is_always_split_among_warps():
    """If 7 of 8 ids belong to other ranks, one warp a row group would leave most of the GPU idle."""
    assert all(rules.gemv(layer_of(48, 7168, 3072), tokens, 6, H100).up.split_k > 1 for tokens in range(1, 81))


def test_a_share_of_the_experts_is_planned_by_the_pairs_that_reach_it():
    whole, share = layer_of(1024, 2048, 768), layer_of(128, 2048, 768, total_experts=1024)
    for tokens in 300, 700, 800, 2500, 2600, 8000, 8800:
        assert (
            rules.experts(share, tokens, 8, H100, False).tiling == rules.experts(whole, tokens, 8, H100, False).tiling
        )


def test_a_small_share_of_large_experts_sorts_out_the_foreign_pairs():
    assert isinstance(rules.experts(layer_of(6, 7168, 3072, total_experts=384), 16, 6, H100, False), plans.Gemv)


def test_any_layer_has_few_plans_and_warmup_meets_them_all():
    for layer, top_k in random_layers(100):
        last = rules.largest_threshold(layer, top_k, H100)
        met = {rules.experts(layer, tokens, top_k, H100, False) for tokens in range(1, last + 1)}
        assert len(met) <= 16
        assert {rules.experts(layer, tokens, top_k, H100, False) for tokens in (last + 1, 3 * last, 1 << 20)} <= met


def test_any_plan_fits_its_layer():
    for layer, top_k in random_layers(300):
        for tokens in 1, 2, 3, 5, 9, 20, 50, 150, 500, 3000:
            chosen = rules.experts(layer, tokens, top_k, H100, False)
            assert getattr(chosen, "fp8", False) == rules.uses_fp8(layer, tokens, top_k)
            assert isinstance(chosen, plans.Wgmma) or not layer.batch_invariant
            if isinstance(chosen, plans.Direct):
                assert chosen.down.split_k << (top_k - 1).bit_length() <= 16
            elif isinstance(chosen, plans.Gemv):
                assert chosen.up.width == chosen.down.width
                assert layer.up.matrices * padded(layer.inner) % (GROUP_ROWS * chosen.up.groups) == 0
                assert padded(layer.hidden) % (GROUP_ROWS * chosen.down.groups) == 0


def test_a_card_with_fewer_sms_cuts_the_same_work_less_finely():
    layer = layer_of(128, 2048, 768)
    small, large = (rules.experts(layer, 1, 8, gpu_for(89, num_sms), False) for num_sms in (24, 128))
    assert small.up.split_k < large.up.split_k
