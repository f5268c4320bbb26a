"""One sequence, token by token. On a GPU every step after the prompt replays one CUDA graph over a static cache."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from transformers import (
    GenerationMixin,
    LogitsProcessorList,
    PreTrainedModel,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from nibblemoe.integrations.transformers.graph import GraphDecoder, NotCapturable, next_logits

_log = logging.getLogger("nibblemoe")


class EagerDecoder:
    """Runs the model as it is, with the cache of its own choice."""

    def __init__(self, model: PreTrainedModel):
        self._model, self._cache = model, None

    def prefill(self, tokens: torch.Tensor) -> torch.Tensor:
        """Start a sequence with `tokens` [1, T], and return the logits [1, V] of the next."""
        self._cache = None
        return self.step(tokens)

    @torch.no_grad()
    def step(self, token: torch.Tensor) -> torch.Tensor:
        logits, self._cache = next_logits(self._model, token, self._cache)
        return logits


def stream_tokens(
    model: PreTrainedModel,
    prompt: Sequence[int],
    *,
    max_new_tokens: int = 256,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    seed: int | None = None,
    stop: Collection[int] | None = None,
    compile: bool = False,
) -> Iterator[int]:
    """The ids that follow `prompt`, each as soon as it is known. The graph is captured before the first.

    Args:
        temperature: 0 takes the likeliest token. Above 0, tokens are drawn, from `seed` if there is one.
        top_k, top_p: Draw only from the k likeliest tokens, and from the fewest that make up that probability.
        stop: Ids that end the text and are not returned; by default the model's own.
        compile: Fuse each layer's small operations with `torch.compile` before the capture. It takes some seconds.
    """
    if not isinstance(model, GenerationMixin):
        raise ValueError(f"a {type(model).__name__} does not write text token by token")
    vocabulary = model.get_input_embeddings().num_embeddings
    if len(prompt) == 0 or not all(0 <= token < vocabulary for token in prompt):
        raise ValueError(f"prompt must be one or more token ids from 0 to {vocabulary - 1}")
    if max_new_tokens < 0:
        raise ValueError(f"max_new_tokens must be at least 0, got {max_new_tokens}")
    if stop is None:
        own = model.generation_config.eos_token_id
        stop = [own] if isinstance(own, int) else own or []
    choose = _chooser(temperature, top_k, top_p, seed)

    def tokens() -> Iterator[int]:
        decoder, token = _decoder(model, len(prompt) + max_new_tokens, compile), None
        for _ in range(max_new_tokens):
            if token is None:
                token = choose(decoder.prefill(torch.tensor([list(prompt)], device=model.device)))
            else:
                token = choose(decoder.step(token))
            if (value := int(token)) in stop:
                return
            yield value

    return tokens()


def _decoder(model: PreTrainedModel, length: int, compile: bool) -> GraphDecoder | EagerDecoder:
    try:
        return GraphDecoder(model, length, compile=compile)
    except NotCapturable as reason:
        if compile or model.device.type == "cuda":
            _log.warning("decoding without a CUDA graph%s: %s", " or compilation" * compile, reason)
        return EagerDecoder(model)


def _chooser(temperature: float, top_k: int, top_p: float, seed: int | None) -> Callable[[torch.Tensor], torch.Tensor]:
    """From logits [1, V] to a token [1, 1]."""
    if not 0 <= temperature < torch.inf:
        raise ValueError(f"temperature must be a number of at least 0, got {temperature}")
    if top_k < 0 or not 0 < top_p <= 1:
        raise ValueError(f"top_k must be at least 0 and top_p in (0, 1], got {top_k} and {top_p}")
    if temperature == 0:
        return lambda logits: logits.argmax(-1, keepdim=True)
    warp = LogitsProcessorList([TemperatureLogitsWarper(float(temperature))])
    warp += [TopKLogitsWarper(top_k)] if top_k else []
    warp += [TopPLogitsWarper(top_p)] if top_p < 1 else []
    generator = None if seed is None else torch.Generator().manual_seed(seed)

    def draw(logits: torch.Tensor) -> torch.Tensor:
        # One uniform number from the host, so that a seed means the same on every device.
        cumulative = warp(None, logits.float() - logits.max()).softmax(-1).double().cumsum(-1)
        share = 1 - torch.rand((), generator=generator, dtype=torch.float64, device="cpu").item()
        return torch.searchsorted(cumulative, share * cumulative[:, -1:])

    return draw
