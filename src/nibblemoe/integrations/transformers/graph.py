"""A decoding step as one CUDA graph.

A graph replays kernels and no Python. So the step must never wait for the GPU, and all that changes from one token
to the next must lie in tensors that stay where they are. Both are checked before the capture.
"""

from __future__ import annotations

import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, StaticCache, StaticLayer, StaticSlidingWindowLayer

from nibblemoe.integrations.transformers.step import compiled_layers, one_token_attention


class NotCapturable(Exception):
    """Says why a model's step cannot be a graph."""


class GraphDecoder:
    """Decodes one sequence at a time, of up to `length` tokens. A step overwrites the logits of the one before."""

    @torch.no_grad()
    def __init__(self, model: PreTrainedModel, length: int, *, compile: bool = False):
        self._model, self._length, self._room, device = model, length, 0, _one_gpu(model)
        self._cache = _static_cache(model, max(length, 8))  # with room for the trial steps
        self._token = torch.zeros((1, 1), dtype=torch.int64, device=device)
        self._position = torch.zeros_like(self._token)
        with one_token_attention():
            self._check_replayable()
            with compiled_layers(model, self._cache) if compile else nullcontext():
                self._replay = _capture(self._step, device)

    @torch.no_grad()
    def prefill(self, tokens: torch.Tensor) -> torch.Tensor:
        """Start a sequence with `tokens` [1, T], and return the logits [1, V] of the next."""
        self._room = self._length
        self._take_room(tokens.shape[1])
        self._cache.reset()
        self._position.fill_(tokens.shape[1])
        return self._run(tokens, torch.arange(tokens.shape[1], device=tokens.device)[None])

    def step(self, token: torch.Tensor) -> torch.Tensor:
        self._take_room(1)
        self._token.copy_(token)
        return self._replay()

    def _check_replayable(self) -> None:
        self._step()  # allocates the cache and compiles our kernels
        self._step()
        before = _host_state(self._cache)
        with _refusing_to_wait():
            self._step()
        if _host_state(self._cache) != before:
            raise NotCapturable("its cache keeps part of its state outside fixed tensors")

    def _take_room(self, tokens: int) -> None:
        if tokens > self._room:
            raise ValueError(f"the cache has room for {self._room} more of its {self._length} tokens, not {tokens}")
        self._room -= tokens

    def _step(self) -> torch.Tensor:
        logits = self._run(self._token, self._position)
        self._position += 1
        return logits

    def _run(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return next_logits(self._model, tokens, self._cache, position_ids=positions)[0]


def next_logits(
    model: PreTrainedModel, tokens: torch.Tensor, cache: Cache | None, **keywords: Any
) -> tuple[torch.Tensor, Cache]:
    """The logits [1, V] of the token after `tokens`, and the cache, under whichever name transformers has for it."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    output = model(input_ids=tokens, use_cache=True, logits_to_keep=1, **{name: cache}, **keywords)
    return output.logits[:, -1], output[name]


def _one_gpu(model: PreTrainedModel) -> torch.device:
    devices = {tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())}
    if len(devices) > 1 or model.device.type != "cuda":
        raise NotCapturable(f"the model is on {' and '.join(sorted(map(str, devices)))}, not on one GPU")
    return model.device


def _static_cache(model: PreTrainedModel, length: int) -> Cache:
    if not model._supports_default_dynamic_cache():
        raise NotCapturable("it has a cache of its own")
    try:
        cache = StaticCache(model.config, length)
    except KeyError as error:
        raise NotCapturable(f"transformers has no static cache for its {error} layers") from None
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


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        except RuntimeError as error:
            if "synchronizing CUDA operation" not in str(error):
                raise
            raise NotCapturable("its code in transformers waits for the GPU in every step") from None
        finally:
            torch.cuda.set_sync_debug_mode(mode)


def _capture(step: Callable[[], torch.Tensor], device: torch.device) -> Callable[[], torch.Tensor]:
    with torch.cuda.device(device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # libraries set up a stream, and the compiler does its work, on first use
        with torch.cuda.graph(graph, stream=stream):
            logits = step()

    def replay() -> torch.Tensor:
        graph.replay()
        return logits

    return replay
