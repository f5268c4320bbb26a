import pytest
import torch

from nibblemoe.generation.sampling import sampler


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
