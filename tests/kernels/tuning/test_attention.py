import random

import pytest

from nibblemoe.kernels.tuning.attention import MOST_SPLITS, Problem, choose
from nibblemoe.kernels.tuning.device import H100, gpu_for


def problem(sequences, each, keys, window=None):
    return Problem(sequences * each, sequences, each > 1, 8, 4, 128, keys, window or keys)


@pytest.mark.parametrize(
    ("given", "wgmma", "splits"),
    [
        (problem(1, 1, 8192), False, 33),
        (problem(1, 1, 8192, window=128), False, 2),
        (problem(256, 1, 512), False, 1),
        (problem(64, 1, 32768), False, 4),  # full already, but one sequence may be far longer than the others
        (problem(1, 16, 16384), False, 16),
        (problem(256, 16, 16), False, 1),
        (problem(1, 128, 16384), True, 1),
        (problem(1, 4096, 4096, window=16), True, 1),
    ],
)
def test_choices_on_an_h100(given, wgmma, splits):
    plan = choose(given, H100)
    assert (plan.wgmma, plan.splits) == (wgmma, splits)


def test_every_plan_can_run():
    draw = random.Random(0)
    for _ in range(2000):
        given = problem(*(int(2 ** draw.uniform(0, bits)) for bits in (10, 12)), int(2 ** draw.uniform(0, 20)) - 1)
        arch = draw.choice([80, 86, 89, 90, 100, 120])
        plan = choose(given, gpu_for(arch, draw.randint(16, 190)))
        assert 1 <= plan.filling <= plan.splits <= MOST_SPLITS
        assert not plan.wgmma or (arch, plan.splits) == (90, 1)
        assert given.items(plan.block_m) * plan.block_m >= given.tokens * given.kv_heads * given.group
