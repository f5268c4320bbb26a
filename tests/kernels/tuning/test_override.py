from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from nibblemoe.kernels.spec import LinearSpec
from nibblemoe.kernels.tuning import attention, fp4, linear, override, unquantized
from nibblemoe.kernels.tuning.device import GPUS, H100
from nibblemoe.kernels.tuning.plans import BlockScaled, Direct, Gemv, GemvConfig, Mma, Tiled
from tests.kernels.tuning.test_attention import problem
from tests.kernels.tuning.test_fp4 import layer_of, random_layers

LAYER, LINEAR, CONFIG = layer_of(128, 2048, 768), LinearSpec("nvfp4", 1, 512, 512, False), GemvConfig(1, 2, 1)


def chosen(layer=LAYER, gpu=H100, fp16=False):
    return fp4.experts(layer, 1, 8, gpu, fp16)


def test_it_holds_inside_the_block_and_in_this_thread_alone():
    usual = chosen()
    with override(experts=Mma()), ThreadPoolExecutor(1) as pool:
        with override(linear=CONFIG):
            assert (chosen(), linear.linear(LINEAR, 999, H100, False)) == (Mma(), CONFIG)
        assert linear.linear(LINEAR, 999, H100, False) != CONFIG
        assert pool.submit(chosen).result() == usual
    assert chosen() == usual != Mma()


def test_a_function_can_adjust_what_the_rule_gives():
    usual = unquantized.choose(4096, 8, 2048, H100)
    with override(unquantized=lambda *call: replace(unquantized.choose(*call), stages=2)):
        assert unquantized.choose(4096, 8, 2048, H100) == replace(usual, stages=2) != usual


def test_no_plan_that_the_rules_give_is_refused():
    with override(experts=fp4.experts):
        for (layer, top_k), gpu in zip(random_layers(600), 100 * list(GPUS.values()), strict=True):
            for tokens in 1, 3, 20, 150, 3000:
                assert fp4.experts(layer, tokens, top_k, gpu, True)


@pytest.mark.parametrize(
    ("plan", "call", "cause"),
    [
        (fp4.LARGE_WGMMA, {"gpu": GPUS[80]}, "sm_80 has no wgmma"),
        (fp4.LARGE_WGMMA, {"layer": replace(LAYER, full_range_up=True), "fp16": True}, "cannot take float16"),
        (replace(fp4.NARROW_WGMMA, widths=(20, 32)), {}, "its widths must rise in multiples of 8"),
        (replace(fp4.NARROW_WGMMA, widths=(16, 48)), {}, "to one of 32"),
        (replace(fp4.NARROW_WGMMA, widths=(64, 32)), {}, "its widths must rise"),
        (fp4.FP8_WGMMA, {}, "FP8 needs w4a8"),
        (BlockScaled(16), {}, "laid out for another kernel"),
        (Mma(), {"layer": replace(LAYER, block_scaled=True)}, "laid out for another kernel"),
        (Direct(CONFIG, CONFIG), {"layer": replace(LAYER, precision="w4a4")}, "w4a4 needs sorted rows"),
        (Direct(CONFIG, replace(CONFIG, split_k=4)), {}, "top-8 needs too many warps"),
        (Gemv(CONFIG, CONFIG), {"layer": replace(LAYER, batch_invariant=True)}, "batch_invariant needs a GEMM"),
        (Gemv(CONFIG, replace(CONFIG, width=16)), {}, "one width"),
        (Gemv(replace(CONFIG, groups=32), CONFIG), {}, "groups do not divide"),
    ],
)
def test_a_plan_that_would_give_wrong_numbers_is_refused(plan, call, cause):
    with override(experts=plan), pytest.raises(ValueError, match=cause):
        chosen(**call)


def test_the_other_planners_refuse_too():
    with override(linear=Tiled(Mma(), 65)), pytest.raises(ValueError, match="no tile of that width"):
        linear.linear(LINEAR, 1, H100, False)
    with override(attention=lambda given, _: attention.wgmma(given)), pytest.raises(ValueError, match="no wgmma"):
        attention.choose(problem(1, 1, 64), GPUS[89])


def test_mistakes_are_named():
    with override(experts="mma"), pytest.raises(TypeError, match="'mma' is not a plan of the experts planner"):
        chosen()
    with pytest.raises(TypeError, match="no planner named 'expert'"), override(expert=Mma()):
        pass
