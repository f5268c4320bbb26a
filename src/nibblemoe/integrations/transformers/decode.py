"""One sequence's tokens as they come, for the commands: from the fastest decoder that can run the model."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, Protocol

import torch
from transformers import GenerationMixin, PreTrainedModel
from transformers.cache_utils import DynamicCache

from nibblemoe.generation import graph
from nibblemoe.generation.decoder import Decoder, decode
from nibblemoe.generation.positions import max_positions
from nibblemoe.generation.prompts import stop_tokens
from nibblemoe.generation.sampling import Sampling
from nibblemoe.integrations.transformers import paths
from nibblemoe.integrations.transformers._private import takes_standard_cache
from nibblemoe.integrations.transformers.captured import GraphDecoder, next_logits

KEYS_AND_VALUES = ("DynamicLayer", "DynamicSlidingWindowLayer")  # one of each for a token, and no other state

_log = logging.getLogger("nibblemoe")


def stream_tokens(
    model: PreTrainedModel,
    prompt: Sequence[int],
    *,
    max_new_tokens: int = 256,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    seed: int | None = None,
    repetition_penalty: float = 1.0,
    stop: Collection[int] | None = None,
    compile: bool = False,
) -> Iterator[int]:
    """The ids that follow `prompt`, each as soon as it is known. The graph is captured before the first.

    Args:
        temperature: 0 takes the likeliest token. Above 0, tokens are drawn, from `seed` if there is one.
        top_k, top_p: Draw only from the k likeliest tokens, and from the fewest that make up that probability.
        repetition_penalty: As in transformers: above 1, the tokens so far become less likely.
        stop: Ids that end the text and are not returned; by default the model's own.
        compile: For a family with no fused step, fuse each layer's small operations with `torch.compile` before the
            capture. It takes some seconds.
    """
    check_prompt(model, prompt)
    if max_new_tokens < 0:
        raise ValueError(f"max_new_tokens must be at least 0, got {max_new_tokens}")
    positions = max_positions(vars(model.config.get_text_config()))
    if positions and len(prompt) + max_new_tokens > positions:
        _log.warning("%d + %d new tokens go beyond the model's %d positions", len(prompt), max_new_tokens, positions)
    ends = stop_tokens(model.generation_config) if stop is None else stop
    sample = Sampling(temperature, top_k, top_p, seed, repetition_penalty).sampler(prompt)

    def tokens() -> Iterator[int]:
        decoder = choose_decoder(model, len(prompt) + max_new_tokens, compile)
        yield from decode(decoder, torch.tensor([list(prompt)], device=model.device), max_new_tokens, sample, ends)

    return tokens()


def check_prompt(model: PreTrainedModel, prompt: Sequence[int]) -> None:
    if not isinstance(model, GenerationMixin):
        raise ValueError(f"a {type(model).__name__} does not write text token by token")
    vocabulary = model.get_input_embeddings().num_embeddings
    if len(prompt) == 0 or not all(0 <= token < vocabulary for token in prompt):
        raise ValueError(f"prompt must be one or more token ids from 0 to {vocabulary - 1}")


def choose_decoder(model: PreTrainedModel, length: int, compile: bool, *, rewinding: bool = False) -> "Rewinding":
    """The fastest that can run `model` for `length` tokens."""
    with suppress(graph.NotCapturable):
        if paths.may_be_fast(model) and (fused := paths.decoders_of(model).fused(1)):
            fused.can_rewind = rewinding and fused.forgets_steps
            return fused
    try:
        return GraphDecoder(model, length, compile=compile)
    except graph.NotCapturable as reason:
        if compile or model.device.type == "cuda":
            _log.warning("decoding without a CUDA graph%s: %s", " or compilation" * compile, reason)
        return EagerDecoder(model, rewinding=rewinding)


class Rewinding(Decoder, Protocol):
    can_rewind: bool

    def resume(self, kept: int, tokens: torch.Tensor) -> torch.Tensor:
        """Go on with `tokens` from the first `kept` of the sequence, if it `can_rewind`."""


class EagerDecoder:
    """Runs the model as it is, with the cache of its own choice, or for `rewinding` with one that drops no token."""

    def __init__(self, model: PreTrainedModel, *, rewinding: bool = False):
        self._model = model
        self._cache: Any = None
        self.can_rewind = rewinding and caches_only(model, *KEYS_AND_VALUES)

    def prefill(self, tokens: torch.Tensor) -> torch.Tensor:
        self._cache = DynamicCache() if self.can_rewind else None
        return self.step(tokens)

    def resume(self, kept: int, tokens: torch.Tensor) -> torch.Tensor:
        """Go on with `tokens` from the first `kept` of the sequence, if it `can_rewind`."""
        if surplus := self._cache.get_seq_length() - kept:
            self._cache.crop(-surplus)
        return self.step(tokens)

    @torch.no_grad()
    def step(self, token: torch.Tensor) -> torch.Tensor:
        logits, self._cache = next_logits(self._model, token, self._cache)
        return logits


def caches_only(model: PreTrainedModel, *kinds: str) -> bool:
    """Whether each layer of its cache is of one of these classes, not all of which every transformers has."""
    return takes_standard_cache(model) and all(
        type(layer).__name__ in kinds for layer in DynamicCache(config=model.config).layers
    )
