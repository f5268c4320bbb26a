import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from nibblemoe.generation.sampling import Sampling, sampler


@pytest.mark.parametrize(
    ("options", "shares"),
    [((1, 0, 1), [1, 4, 2, 3]), ((0.5, 0, 1), [1, 16, 4, 9]), ((1, 3, 1), [0, 4, 2, 3]), ((1, 0, 0.6), [0, 4, 0, 3])],
)
def test_tokens_are_drawn_in_proportion(options, shares):
    choose, scores = sampler(*options, seed=0), torch.tensor([[1.0, 4, 2, 3]]).log()
    counts = torch.cat([choose(scores)[0] for _ in range(1000)]).bincount(minlength=4)
    assert (counts / 1000 - torch.tensor(shares) / sum(shares)).abs().max() < 0.05
    assert (counts == 0).tolist() == [share == 0 for share in shares]


@pytest.mark.parametrize(("temperature", "drawn"), [(5e-324, {1}), (1e-300, {1}), (1e-40, {1}), (1e300, {1, 3})])
def test_a_temperature_beyond_float32_gives_its_limit(temperature, drawn, device):
    choose, scores = sampler(temperature, 2, 1, seed=0), torch.tensor([[1.0, 4, -torch.inf, 3]], device=device)
    assert {choose(scores).item() for _ in range(30)} == drawn


def test_the_repetition_penalty_is_that_of_transformers(device):
    history, choose = [1, 5], Sampling(repetition_penalty=1.7).sampler([1, 5])
    for scores in torch.randn(40, 1, 16, generator=torch.Generator().manual_seed(0)):
        expected = RepetitionPenaltyLogitsProcessor(1.7)(torch.tensor([history]), scores).argmax().item()
        assert choose(scores.to(device)).item() == expected
        history.append(expected)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"frequency_penalty": 0.4}, [0, 0, 0, 1, 0]),
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0]),
        ({"logit_bias": {0: -100, 2: 1.5}}, [2] * 5),
    ],
)
def test_openais_penalties_count_the_answer_and_not_the_prompt(settings, expected, device):
    choose, scores = Sampling(**settings).sampler([0, 0, 0]), torch.tensor([[2.0, 1, 0]], device=device)
    assert [choose(scores).item() for _ in expected] == expected
