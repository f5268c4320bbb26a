"""The benchmark of the single ops must refuse a wrong result, ours or a baseline's."""

import pytest
import torch

from benchmarks.ops.dense import grouped_mm_moe
from benchmarks.ops.harness import Result, Row, WrongResult, check
from nibblemoe import ops, reference
from tests.ops.views import randn


def router_row(ours):
    return Row("route", list, ours, reference.route, reference.route, "reference")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda ids, weights: (ids.flip(1), weights),
        lambda ids, weights: (ids, weights * 1.02),
        lambda ids, weights: (ids, weights * torch.nan),
    ],
)
def test_wrong_ids_a_wrong_factor_and_nan_are_refused(spoil):
    inputs = randn(4, 8), 2
    assert check(router_row(ops.route), inputs) == 0
    with pytest.raises(WrongResult, match="route: nibblemoe is"):
        check(router_row(lambda *given: spoil(*ops.route(*given))), inputs)


def test_the_grouped_mm_baseline_is_checked_and_right():
    x, gate_up, down = (randn(*shape, dtype=torch.bfloat16) / 4 for shape in [(5, 64), (8, 32, 64), (8, 64, 16)])
    inputs = x, randn(5, 8), gate_up, down, 2
    row = Row("moe", list, ops.fused_moe, grouped_mm_moe, reference.fused_moe, "peer", check_baseline=True)
    assert check(row, inputs) == 0
    with pytest.raises(WrongResult, match="moe: peer is"):
        check(row._replace(baseline=lambda *given: 2 * grouped_mm_moe(*given)), inputs)


def test_a_target_is_the_least_speed_up():
    results = [Result("row", 0, ours, 3, "peer", 1.5) for ours in (1, 2, 2.5)]
    assert [(result.speed_up, result.met) for result in results] == [(3, True), (1.5, True), (1.2, False)]
