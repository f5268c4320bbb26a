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
        tokens, token = choose(decoder.step(tokens) if count else decoder.prefill(tokens), sample)
        if token in stop:
            return
        yield token


def choose(logits: torch.Tensor, sample: Sampler) -> tuple[torch.Tensor, int]:
    """The next token, on the device and as a number."""
    token = int(chosen := sample(logits))
    # Logits of NaN give the first id or none, so the other steps are spared the check.
    if token in (0, logits.shape[-1]) and not logits.max().isfinite():
        raise ValueError("the logits hold NaN or inf: a weight is damaged, or float16 overflows")
    return chosen, token
