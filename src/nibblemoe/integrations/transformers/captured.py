"""Any family's own code as a decoder: every step after the prompt replays one CUDA graph over a static cache."""

import inspect
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, StaticCache, StaticLayer, StaticSlidingWindowLayer

from nibblemoe.generation import graph
from nibblemoe.generation.decoder import KeysAndValues, LayerState, Prompt
from nibblemoe.integrations.transformers import caches
from nibblemoe.integrations.transformers._private import takes_standard_cache
from nibblemoe.integrations.transformers.step import compile_layers, replicate

_LEAST_ROOM = 256  # slots for an answer, before the cache must grow
_MOST_IDLE_SLOTS = 8192  # of a cache that is kept, with its graph, for the next call


class GraphDecoder:
    """For `batch` sequences of up to `length` slots, which may begin with padding if it is `padded`."""

    @torch.inference_mode(False)  # in which `NoWaiting` would not see the parts of an operation
    @torch.no_grad()
    def __init__(
        self, model: PreTrainedModel, length: int, *, compile: bool = False, batch: int = 1, padded: bool = False
    ):
        self._model, self.length, self.padded, self.room, device = model, length, padded, 0, graph.one_gpu(model)
        self.cache = _static_cache(model, slots := max(length, 8))  # with room for the trial steps
        self.can_rewind = all(type(layer) is StaticLayer for layer in self.cache.layers)
        self._token = torch.zeros((batch, 1), dtype=torch.int64, device=device)
        self._position = torch.zeros_like(self._token)
        self._masks = {"attention_mask": self._token.new_ones((batch, slots))} if padded else {}
        next_logits(model, self._token, self.cache, position_ids=self._position)  # all that is set up on first use
        self._replica = replicate(model, None if compile else {})
        self._step()
        before = _host_state(self.cache)
        with graph.NoWaiting():
            self._step()
        if _host_state(self.cache) != before:
            raise graph.NotCapturable("its cache keeps part of its state outside fixed tensors")
        if compile:
            compile_layers(self._replica, self.cache)
        self._replay = graph.capture(self._step, device)

    def prefill(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.start(Prompt.of(tokens))

    @torch.no_grad()
    def start(self, prompt: Prompt) -> torch.Tensor:
        self.cache.reset()
        caches.write_static(self.cache, prompt.states, prompt.past)
        for mask in self._masks.values():
            mask.copy_(torch.arange(mask.shape[1], device="cpu") >= torch.tensor(prompt.starts, device="cpu")[:, None])
        return self._run_from(prompt.past, prompt.tokens, prompt.positions)

    @torch.no_grad()
    def resume(self, kept: int, tokens: torch.Tensor) -> torch.Tensor:
        """Go on with `tokens` from the first `kept` of the sequence, if it `can_rewind`."""
        for layer in self.cache.layers:
            layer.cumulative_length.fill_(kept)
        return self._run_from(kept, tokens, Prompt.of(tokens).positions + kept)

    def take_over(self, shorter: "GraphDecoder") -> None:
        _copy_into([self.cache, self._position, self._masks], [shorter.cache, shorter._position, shorter._masks])
        self.room = shorter.room + self.length - shorter.length

    def step(self, token: torch.Tensor) -> torch.Tensor:
        self._take_room(1)
        self._token.copy_(token)
        return self._replay()

    def _run_from(self, start: int, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        self.room = self.length - start
        self._take_room(tokens.shape[1])
        self._position.copy_(positions[:, -1:] + 1)
        masks = {name: mask[:, : start + tokens.shape[1]] for name, mask in self._masks.items()}
        return next_logits(self._model, tokens.contiguous(), self.cache, position_ids=positions, **masks)[0]

    def _take_room(self, tokens: int) -> None:
        if tokens > self.room:
            raise ValueError(f"the cache has room for {self.room} more of its {self.length} tokens, not {tokens}")
        self.room -= tokens

    def _step(self) -> torch.Tensor:
        logits, _ = next_logits(self._replica, self._token, self.cache, position_ids=self._position, **self._masks)
        self._position += 1
        return logits


class GrowingDecoder:
    """A step reads all of a static cache. So that is little longer than the need, and each growth is a new capture."""

    def __init__(self, model: PreTrainedModel, batch: int):
        self._model = object.__new__(type(model))  # a twin, since the model's decoders must not keep it alive
        vars(self._model).update(vars(model))
        self.tokens = torch.zeros((batch, 1), dtype=torch.int64, device=model.device)
        self._graph: GraphDecoder = None  # type: ignore[assignment]
        self.forgets_steps = False

    def prepare(self, prompt: Prompt) -> None:
        wanted, padded, old = _length_for(prompt.past + prompt.tokens.shape[1]), any(prompt.starts), self._graph
        if old is None or not wanted <= old.length <= 2 * wanted or padded != old.padded:
            self._graph = old = None  # type: ignore[assignment]
            self._graph = GraphDecoder(self._model, wanted, batch=len(self.tokens), padded=padded)
        self.forgets_steps = self._graph.can_rewind

    def start(self, prompt: Prompt) -> torch.Tensor:
        return self._graph.start(prompt)

    def step(self, token: torch.Tensor) -> torch.Tensor:
        if not (old := self._graph).room:
            length = _length_for(old.length + old.length // 2)
            self._graph = GraphDecoder(self._model, length, batch=len(self.tokens), padded=old.padded)
            self._graph.take_over(old)
        return self._graph.step(token)

    def states(self, length: int) -> list[LayerState]:
        """A recurrence is copied when it is written."""
        return [
            KeysAndValues(*(each[:, :, :length].clone() for each in state))
            if isinstance(state, KeysAndValues) and state.keys is not None
            else state
            for state in caches.read(self._graph.cache)
        ]

    def release(self) -> None:
        if self._graph.length * len(self.tokens) > _MOST_IDLE_SLOTS:
            self._graph = None  # type: ignore[assignment]


def _length_for(slots: int) -> int:
    """One of a few sizes, so that the next call is likely to want the same."""
    step = max(_LEAST_ROOM, 1 << max(slots.bit_length() - 3, 0))
    return -(-(slots + _LEAST_ROOM) // step) * step


def _copy_into(new: Any, old: Any) -> None:
    """Every tensor of a cache, into the start of its like in a longer one."""
    if isinstance(old, torch.Tensor):
        new[tuple(map(slice, old.shape))] = old
    elif isinstance(old, list | tuple | dict):
        for key in old if isinstance(old, dict) else range(len(old)):
            _copy_into(new[key], old[key])
    elif _is_cache(old):
        _copy_into(vars(new), vars(old))


def _is_cache(value: Any) -> bool:
    return isinstance(value, Cache) or hasattr(value, "is_compileable")


def next_logits(
    model: PreTrainedModel, tokens: torch.Tensor, cache: Cache | None, **keywords: Any
) -> tuple[torch.Tensor, Cache]:
    """The logits [B, V] of the token after `tokens`, and the cache, under whichever name transformers has for it."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    output = model(input_ids=tokens, use_cache=True, logits_to_keep=1, **{name: cache}, **keywords)
    return output.logits[:, -1], output[name]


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
    return _host_state(vars(value)) if _is_cache(value) else value
