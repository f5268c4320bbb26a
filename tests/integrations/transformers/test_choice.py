"""The kernel that chooses a token, against transformers' warpers and PyTorch's draw."""

from functools import partial

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

pytest.importorskip("triton")

from nibblemoe.kernels.block import Draw
from nibblemoe.kernels.gpu.decode import choice
from nibblemoe.kernels.gpu.runtime import launch
from tests.integrations.transformers.decoding import DEVICE, INTERPRETED, where_it_runs

pytestmark = where_it_runs
BATCH, VOCABULARY = (4, 9001) if INTERPRETED else (300, 151936)


def chosen(scores, noise, draw):
    running, tokens, sequences = torch.ones(3, len(scores), 1, dtype=torch.int64, device=DEVICE).unbind()
    given = running[:0], 0, running.clone(), tokens.clone(), (out := sequences.clone()), 0, running.repeat(2, 1)
    launch.launcher(scores.get_device()).run([choice.choose(scores, noise, draw, *given)])
    return out


def scores_with_ties():
    torch.manual_seed(0)
    scores = 2 * torch.randn(BATCH, VOCABULARY, device=DEVICE)
    scores[::2] = (scores[::2] * 8).round() / 8
    scores[1] -= 30
    scores[3, 5:] = -torch.inf
    return scores


def test_the_first_of_the_best_wins():
    scores = scores_with_ties()
    scores[0, [8200, 77]], scores[2, 4000] = 99.0, torch.nan
    assert torch.equal(chosen(scores, None, Draw()), scores.argmax(1, keepdim=True))


@pytest.mark.parametrize(
    "draw", [Draw(1.5), Draw(9.0, 64), Draw(0.6, 20, 0.95), Draw(5.0, 50, 0.4), Draw(1, 30, 1, 0.3)]
)
def test_a_draw_is_that_of_transformers(draw, monkeypatch):
    monkeypatch.setattr(torch, "sort", partial(torch.sort, stable=True))  # as on a GPU, for top-p's last tie
    scores, warped = scores_with_ties(), scores_with_ties()
    warpers = TemperatureLogitsWarper(float(draw.temperature)), TopKLogitsWarper(draw.top_k or VOCABULARY)
    for warper in *warpers, TopPLogitsWarper(draw.top_p), MinPLogitsWarper(draw.min_p):
        warped = warper(None, warped)
    torch.manual_seed(1)
    right = torch.multinomial(warped.softmax(1), 1)
    torch.manual_seed(1)
    assert torch.equal(chosen(scores, torch.empty_like(scores).exponential_(), draw), right)
    if draw.top_k:  # and with all luck on the side of the worst, the last that may be drawn
        worst = chosen(scores, (9 * (scores - scores.amax(1, keepdim=True))).exp().clamp(min=1e-37), draw)
        assert torch.equal(warped.gather(1, worst)[:, 0], warped.nan_to_num(neginf=99).amin(1))
