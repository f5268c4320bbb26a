"""transformers' models as decoders. On a GPU every step after the prompt replays one CUDA graph over a static cache."""

import inspect
import logging
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedModel
from transformers.cache_utils import Cache, DynamicCache, StaticCache, StaticLayer, StaticSlidingWindowLayer

from nibblemoe.generation import graph
from nibblemoe.generation.decoder import decode
from nibblemoe.generation.positions import max_positions
from nibblemoe.generation.prompts import stop_tokens
from nibblemoe.generation.sampling import Sampling
from nibblemoe.integrations.transformers._private import takes_standard_cache
from nibblemoe.integrations.transformers.step import compile_layers, replicate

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
        compile: Fuse each layer's small operations with `torch.compile` before the capture. It takes some seconds.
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


def choose_decoder(
    model: PreTrainedModel, length: int, compile: bool, *, rewinding: bool = False
) -> "EagerDecoder | GraphDecoder":
    """The fastest that can run `model` for `length` tokens."""
    try:
        return GraphDecoder(model, length, compile=compile)
    except graph.NotCapturable as reason:
        if compile or model.device.type == "cuda":
            _log.warning("decoding without a CUDA graph%s: %s", " or compilation" * compile, reason)
        return EagerDecoder(model, rewinding=rewinding)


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


class GraphDecoder:
    """Replays the model's step as a CUDA graph, for a sequence of up to `length` tokens."""

    @torch.inference_mode(False)  # in which `NoWaiting` would not see the parts of an operation
    @torch.no_grad()
    def __init__(self, model: PreTrainedModel, length: int, *, compile: bool = False):
        self._model, self.length, self._room, device = model, length, 0, graph.one_gpu(model)
        self._cache = _static_cache(model, max(length, 8))  # with room for the trial steps
        self.can_rewind = all(type(layer) is StaticLayer for layer in self._cache.layers)
        self._token = torch.zeros((1, 1), dtype=torch.int64, device=device)
        self._position = torch.zeros_like(self._token)
        next_logits(model, self._token, self._cache, position_ids=self._position)  # all that is set up on first use
        self._replica = replicate(model)
        self._step()
        before = _host_state(self._cache)
        with graph.NoWaiting():
            self._step()
        if _host_state(self._cache) != before:
            raise graph.NotCapturable("its cache keeps part of its state outside fixed tensors")
        if compile:
            compile_layers(self._replica, self._cache)
        self._replay = graph.capture(self._step, device)

    @torch.no_grad()
    def prefill(self, tokens: torch.Tensor) -> torch.Tensor:
        self._cache.reset()
        return self._run_from(0, tokens)

    @torch.no_grad()
    def resume(self, kept: int, tokens: torch.Tensor) -> torch.Tensor:
        """Go on with `tokens` from the first `kept` of the sequence, if it `can_rewind`."""
        for layer in self._cache.layers:
            layer.cumulative_length.fill_(kept)
        return self._run_from(kept, tokens)

    def _run_from(self, start: int, tokens: torch.Tensor) -> torch.Tensor:
        self._room, end = self.length - start, start + tokens.shape[1]
        self._take_room(tokens.shape[1])
        self._position.fill_(end)
        positions = torch.arange(start, end, device=tokens.device)[None]
        return next_logits(self._model, tokens, self._cache, position_ids=positions)[0]

    def step(self, token: torch.Tensor) -> torch.Tensor:
        self._take_room(1)
        self._token.copy_(token)
        return self._replay()

    def _take_room(self, tokens: int) -> None:
        if tokens > self._room:
            raise ValueError(f"the cache has room for {self._room} more of its {self.length} tokens, not {tokens}")
        self._room -= tokens

    def _step(self) -> torch.Tensor:
        logits, _ = next_logits(self._replica, self._token, self._cache, position_ids=self._position)
        self._position += 1
        return logits


def next_logits(
    model: PreTrainedModel, tokens: torch.Tensor, cache: Cache | None, **keywords: Any
) -> tuple[torch.Tensor, Cache]:
    """The logits [B, V] of the token after `tokens`, and the cache, under whichever name transformers has for it."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    output = model(input_ids=tokens, use_cache=True, logits_to_keep=1, **{name: cache}, **keywords)
    return output.logits[:, -1], output[name]


def caches_only(model: PreTrainedModel, *kinds: str) -> bool:
    """Whether each layer of its cache is of one of these classes, not all of which every transformers has."""
    return takes_standard_cache(model) and all(
        type(layer).__name__ in kinds for layer in DynamicCache(config=model.config).layers
    )


def _static_cache(model: PreTrainedModel, length: int) -> Cache:
    if not takes_standard_cache(model):
        raise graph.NotCapturable("it has a cache of its own")
    try:
        cache = StaticCache(model.config, length)
    except KeyError as error:
        raise graph.NotCapturable(f"transformers has no static cache for its {error} layers") from None
    # A window's cache counts its tokens in Python. With all of them kept, the mask alone makes the window.
    cache.layers = [StaticLayer(length) if type(layer) is StaticSlidingWindowLayer else layer for layer in cache.layers]
    return cache


def _host_state(value: Any) -> Any:
    """All that Python knows of a cache: its numbers, and where its tensors are."""
    if isinstance(value, torch.Tensor):
        return value.data_ptr(), value.shape
    if isinstance(value, list | tuple):
        return [_host_state(item) for item in value]
    if isinstance(value, dict):
        return {key: _host_state(item) for key, item in value.items()}
    return _host_state(vars(value)) if isinstance(value, Cache) or hasattr(value, "is_compileable") else value
