import pytest
import torch

from nibblemoe.generation.decoder import decode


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
