"""What a decoder does, and the loop that drives one."""

from collections.abc import Callable, Collection, Iterator
from typing import Protocol

import torch

Sampler = Callable[[torch.Tensor], torch.Tensor]  # from logits [1, V] to a token [1, 1]


class Decoder(Protocol):
    """A model and the cache of one sequence. Each call gives the next token's logits [1, V], valid until the next."""

    def prefill(self, tokens: torch.Tensor) -> torch.Tensor:
        """Start a sequence with `tokens` [1, T]."""

    def step(self, token: torch.Tensor) -> torch.Tensor:
        """Add `token` [1, 1] to it."""


def decode(decoder: Decoder, tokens: torch.Tensor, limit: int, sample: Sampler, stop: Collection[int]) -> Iterator[int]:
    """Up to `limit` ids that follow `tokens` [1, T], each as soon as it is known. One in `stop` ends them, unseen."""
    for count in range(limit):
        tokens = sample(decoder.step(tokens) if count else decoder.prefill(tokens))
        if (token := int(tokens)) in stop:
            return
        yield token
