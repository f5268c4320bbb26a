"""A decoder that outlives one answer, for a chat or a server."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from operator import eq

import torch
from transformers import PreTrainedModel

from nibblemoe.generation.decoder import decode
from nibblemoe.generation.sampling import Sampling
from nibblemoe.integrations.transformers.decode import GraphDecoder, Rewinding, check_prompt, choose_decoder

_LEAST_LENGTH = 1024
_LEAST_ROOM = 256  # for an answer, before the cache must grow
_STEP_COST = 16  # in tokens of a prompt, roughly


class KeptDecoder:
    """Keeps its CUDA graph from one sequence to the next, and with `reuse` the cache of the tokens that they share.

    A step reads all of a static cache, so its length is a power of two near the need, and the step is captured again
    when that changes. One thread at a time may use the decoder.

    Args:
        reuse: Saves work on a prompt, but the last bits of the logits then depend on the sequences before.
    """

    def __init__(self, model: PreTrainedModel, *, compile: bool = False, reuse: bool = False):
        self._model, self._compile, self._reuse = model, compile, reuse
        self._decoder: Rewinding | None = None
        self._cached: list[int] = []  # empty during a call, since one that fails leaves the layers at odds

    def stream(self, prompt: Sequence[int], limit: int, sampling: Sampling) -> Iterator[int]:
        """`limit` ids that follow `prompt`. Whoever reads them decides on an earlier end."""
        check_prompt(self._model, prompt)
        return decode(self, torch.tensor([prompt], device=self._model.device), limit, sampling.sampler(prompt), ())

    def prefill(self, tokens: torch.Tensor) -> torch.Tensor:
        ids, decoder = tokens[0].tolist(), self._fitting(tokens.shape[1])
        cached, self._cached = self._cached, []
        shared = sum(takewhile(bool, map(eq, cached, ids[:-1]))) if self._reuse else 0
        if shared and decoder.can_rewind:
            logits = decoder.resume(shared, tokens[:, shared:])
        elif shared == len(cached) and (len(ids) - shared) * _STEP_COST <= len(ids):
            # A recurrent state is sure to be carried on only by single tokens.
            for token in tokens[:, shared:].split(1, 1):
                logits = decoder.step(token)
        else:
            logits = decoder.prefill(tokens)
        self._cached = ids
        return logits

    def step(self, token: torch.Tensor) -> torch.Tensor:
        assert self._decoder is not None
        if len(self._cached) == self._length():
            return self.prefill(torch.cat([token.new_tensor([self._cached]), token], 1))
        cached, self._cached = self._cached, []
        cached.append(int(token))  # before the step is launched, or this would wait for it
        logits = self._decoder.step(token)
        self._cached = cached
        return logits

    def _length(self) -> int | None:
        return self._decoder.length if isinstance(self._decoder, GraphDecoder) else None

    def _fitting(self, tokens: int) -> Rewinding:
        wanted, length = max(_LEAST_LENGTH, 1 << (tokens + _LEAST_ROOM - 1).bit_length()), self._length()
        if self._decoder is None or (length and not wanted <= length <= 4 * wanted):
            self._decoder, self._cached = None, []  # which frees the old cache first
            self._decoder = choose_decoder(self._model, wanted, self._compile, rewinding=self._reuse)
        return self._decoder
