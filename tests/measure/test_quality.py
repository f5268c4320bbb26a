import math

import pytest
import torch

from nibblemoe.measure.quality import cut_windows, score

WINDOWS = [torch.tensor([0, 1, 1])]


def logits(*probabilities):
    return [torch.tensor(probabilities).log().expand(3, -1)]


def test_a_worked_example():
    got = score(WINDOWS, logits(0.5, 0.25, 0.25), logits(0.0, 1.0, 0.0))
    assert (got.perplexity, got.kl_divergence, got.top1_agreement) == pytest.approx((4, math.log(4), 0))


def test_a_last_window_with_nothing_to_predict_is_dropped():
    assert [window.tolist() for window in cut_windows([1, 2, 3, 4, 5], 2)] == [[1, 2], [3, 4]]
    assert [window.tolist() for window in cut_windows([1, 2, 3], 3, start=[9])] == [[9, 1, 2], [9, 3]]


def test_logits_that_cannot_be_scored():
    with pytest.raises(ValueError, match="baseline has a vocabulary of 3, and the model of 2"):
        score(WINDOWS, logits(0.5, 0.5), logits(0.5, 0.25, 0.25))
    with pytest.raises(ValueError, match="NaN"):
        score(WINDOWS, logits(0.5, math.nan))
