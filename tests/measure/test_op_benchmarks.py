"""The benchmark of the single ops must refuse a wrong result, ours or a baseline's."""

import os
import subprocess
import sys

import pytest
import torch

from benchmarks.contenders import PEER_TOLERANCE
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


def test_a_baseline_can_be_checked_too():
    row = router_row(ops.route)._replace(baseline=lambda logits, top_k: ops.route(-logits, top_k))
    assert check(row, (randn(4, 8), 2)) == 0
    with pytest.raises(WrongResult, match="route: reference is"):
        check(row._replace(check_baseline=True), (randn(4, 8), 2))


GROUPED_MM = """
import torch
from benchmarks.ops.dense import grouped_mm_moe
from benchmarks.peers.grouped_mm import GroupedMm
from nibblemoe import reference
from nibblemoe.measure.error import worst_row_error
from nibblemoe.measure.inputs import random_calls, random_weights
from nibblemoe.measure.shapes import Shape
from tests.ops.views import randn

x, gate_up, down = (randn(*shape, dtype=torch.bfloat16) / 4 for shape in [(5, 64), (8, 32, 64), (8, 64, 16)])
inputs = x, randn(5, 8), gate_up, down, 2
print(worst_row_error(grouped_mm_moe(*inputs), reference.fused_moe(*inputs)))

shape = Shape(64, 32, 4, 2, "mxfp4", "swiglu_oai", biases=True)
weights, (call,) = random_weights(shape), random_calls(shape, 5, 1)
call.ids[0, 1] = -1
print(worst_row_error(GroupedMm(shape, weights).bind(call, 2)(), reference.fp4_experts(*call, **weights.arguments())))
"""


def test_the_grouped_mm_baseline_is_right_in_both_benchmarks():
    """In Triton's interpreter, which must be chosen before Triton is imported."""
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", GROUPED_MM], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [float(error) < PEER_TOLERANCE for error in done.stdout.split()] == [True, True]


def test_a_target_is_the_least_speed_up():
    results = [Result("row", 0, ours, 3, "peer", 1.5) for ours in (1, 2, 2.5)]
    assert [(result.speed_up, result.met) for result in results] == [(3, True), (1.5, True), (1.2, False)]
