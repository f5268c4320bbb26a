"""What a decoder does, and the loop that drives one."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple, Protocol, Self

import torch

Sampler = Callable[[torch.Tensor], torch.Tensor]  # from logits [1, V] to a token [1, 1]


class Decoder(Protocol):
    """A model and the cache of one sequence. Each call gives the next token's logits [1, V], valid until the next."""

    def prefill(self, tokens: torch.Tensor) -> torch.Tensor:
        """Start a sequence with `tokens` [1, T]."""

    def step(self, token: torch.Tensor) -> torch.Tensor:
        """Add `token` [1, 1] to it."""


class KeysAndValues(NamedTuple):
    """[B, KV, slots, D]: an attention layer's latest slots."""

    keys: torch.Tensor
    values: torch.Tensor


class Recurrence(NamedTuple):
    inputs: torch.Tensor  # a convolution's latest, [B, channels, taps]
    state: torch.Tensor


LayerState = KeysAndValues | Recurrence


class Prompt(NamedTuple):
    """The new tokens of a batch, and what came before them. A slot is a token's place in the cache."""

    tokens: torch.Tensor  # int64 [B, T]
    positions: torch.Tensor  # the same
    starts: list[int]  # each sequence's first slot that is not padding
    past: int = 0  # the slots before these tokens
    states: Sequence[LayerState] = ()  # of those slots
    windows: Sequence[int] | None = None  # how many slots of each layer will be wanted back, with 0 for all
    most: int | None = None  # the slots at which the sequences end at the latest

    @classmethod
    def of(cls, tokens: torch.Tensor) -> Self:
        return cls(tokens, torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens), [0] * len(tokens))


class BatchDecoder(Protocol):
    """A model and the caches of batches of one size. Logits are [B, V], and valid until the next call."""

    tokens: torch.Tensor  # int64 [B, 1]: the cheapest to pass to `step`
    forgets_steps: bool  # `states` can leave the last step out

    def prepare(self, prompt: Prompt) -> None:
        """Compile and capture what `start` needs, or raise `NotCapturable`."""

    def start(self, prompt: Prompt) -> torch.Tensor: ...

    def step(self, token: torch.Tensor) -> torch.Tensor: ...

    def states(self, length: int) -> list[LayerState]:
        """As they were at `length` slots. They are the caller's."""

    def release(self) -> None:
        """Free the caches."""


def decode(decoder: Decoder, tokens: torch.Tensor, limit: int, sample: Sampler, stop: Collection[int]) -> Iterator[int]:
    """Up to `limit` ids that follow `tokens` [1, T], each as soon as it is known. One in `stop` ends them, unseen."""
    ahead = None
    for count in range(limit):
        logits = ahead if ahead is not None else decoder.step(tokens) if count else decoder.prefill(tokens)
        tokens, token = choose(logits, sample)
        if token in stop:
            return
        ahead = decoder.step(tokens) if tokens.is_cuda and count + 1 < limit else None  # while the caller is busy
        yield token


def choose(logits: torch.Tensor, sample: Sampler) -> tuple[torch.Tensor, int]:
    """The next token, on the device and as a number."""
    token = int(chosen := sample(logits))
    # Logits of NaN give the first id or none, so the other steps are spared the check.
    if token in (0, logits.shape[-1]) and not logits.max().isfinite():
        raise ValueError("the logits hold NaN or inf: a weight is damaged, or float16 overflows")
    return chosen, token
