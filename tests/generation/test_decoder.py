import pytest
import torch

from nibblemoe.generation.decoder import decode
from nibblemoe.generation.sampling import sampler


class Summing:
    """Predicts the sum of all tokens so far."""

    def prefill(self, tokens):
        self.tokens = tokens[0].tolist()
        return torch.eye(64)[None, sum(self.tokens)]

    def step(self, token):
        return self.prefill(torch.tensor([[*self.tokens, token.item()]]))


@pytest.mark.parametrize(
    ("limit", "stop", "expected", "seen"), [(3, [], [3, 6, 12], [1, 2, 3, 6]), (9, [12, 1], [3, 6], [1, 2, 3, 6])]
)
def test_each_token_is_fed_back_and_no_step_is_run_past_the_end(limit, stop, expected, seen):
    decoder = Summing()
    tokens = decode(decoder, torch.tensor([[1, 2]]), limit, lambda logits: logits.argmax(-1, keepdim=True), stop)
    assert (list(tokens), decoder.tokens) == (expected, seen)


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_of_nan_are_an_error_and_no_token(temperature, device):
    decoder = Summing()
    decoder.prefill = lambda tokens: torch.full((1, 64), torch.nan, device=device)
    with pytest.raises(ValueError, match="NaN"):
        next(decode(decoder, torch.tensor([[1]]), 1, sampler(temperature, 0, 1, None), []))
