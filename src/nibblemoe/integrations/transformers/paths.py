"""Which way a model decodes, and the decoders that it keeps from one call to the next."""

from __future__ import annotations

import logging
import threading
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from transformers import PreTrainedModel

from nibblemoe.generation import graph
from nibblemoe.generation.decoder import BatchDecoder, Prompt
from nibblemoe.generation.description import Description
from nibblemoe.generation.fused.cpu import CpuDecoder, unsuited
from nibblemoe.generation.fused.decoder import FusedDecoder
from nibblemoe.integrations.transformers.captured import GrowingDecoder
from nibblemoe.integrations.transformers.describe import NotFused, describe
from nibblemoe.integrations.transformers.signature import signature
from nibblemoe.integrations.transformers.verify import trial_prompt, verify

_MOST_IDLE = 4  # decoders, of any batch sizes
_log = logging.getLogger("nibblemoe")


class DecodingPath(NamedTuple):
    """How `generate` runs a model's steps."""

    name: str  # "fused", "graph" (the family's own code in a CUDA graph) or "eager" (transformers' loop)
    reason: str  # why it is no faster one; empty for "fused"


class Decoders:
    """Those of a model as it was at one `signature`. They refer to its parts and never to it, so `del` frees it."""

    def __init__(self, model: PreTrainedModel, summary: list[Any], first: Prompt | None):
        self.summary, self._idle, self._lock = summary, list[BatchDecoder](), threading.Lock()
        self._refused: dict[tuple[int, bool], str] = {}  # by batch size, and whether there is padding
        self._description: Description | None = None
        self.not_fused, self.on_cpu = "", on_cpu(model)
        if not self.on_cpu or not all(each.is_cpu for each in chain(model.parameters(), model.buffers())):
            graph.one_gpu(model)
        try:
            self._fuse(model, first)
        except NotFused as reason:
            self.not_fused = str(reason)

    def _fuse(self, model: PreTrainedModel, first: Prompt | None) -> None:
        if not may_be_fast(model):
            raise NotFused("it is not on a GPU")
        description = describe(model)
        if self.on_cpu and (obstacle := unsuited(description)):
            raise NotFused(obstacle)
        decoder = self._new(description, 1)
        decoder.compile_for(trial_prompt(decoder), *([first] if first and len(first.tokens) == 1 else []))
        try:
            verify(model, decoder)
        except NotFused as reason:
            _log.warning("decoding runs the family's own code, which is slower: %s", reason)
            raise
        self._description, self._idle = decoder.description, [decoder]

    def fused(self, batch: int) -> FusedDecoder | None:
        """One that no other thread has."""
        return None if self._description is None else self._take(batch) or self._new(self._description, batch)

    def start(self, model: PreTrainedModel, prompt: Prompt) -> tuple[BatchDecoder, torch.Tensor]:
        """A decoder that has run `prompt`, and its logits."""
        batch, padded = kind = len(prompt.tokens), any(prompt.starts)
        if self.on_cpu and self.not_fused:
            raise graph.NotCapturable(self.not_fused)
        if kind in self._refused:
            raise graph.NotCapturable(self._refused[kind])
        decoder: BatchDecoder = self.fused(batch) or self._take(batch) or GrowingDecoder(model, batch)
        try:
            decoder.prepare(prompt)
        except graph.NotCapturable as reason:
            self._refused[kind] = f"{'with padding, ' * padded}{reason}"
            raise graph.NotCapturable(self._refused[kind]) from None
        return decoder, decoder.start(prompt)

    def give_back(self, decoder: BatchDecoder) -> None:
        decoder.release()
        with self._lock:
            self._idle = [decoder, *self._idle][:_MOST_IDLE]

    def _new(self, description: Description, batch: int) -> FusedDecoder:
        if self.on_cpu:
            return CpuDecoder(description, batch)
        from nibblemoe.generation.fused.gpu import GpuDecoder  # which needs Triton

        return GpuDecoder(description, batch)

    def _take(self, batch: int) -> Any:
        with self._lock:
            found = next((each for each in self._idle if len(each.tokens) == batch), None)
            self._idle = [each for each in self._idle if each is not found]
        return found


_DESCRIBING = threading.RLock()
_kept: WeakKeyDictionary[PreTrainedModel, Decoders] = WeakKeyDictionary()
_said: WeakKeyDictionary[PreTrainedModel, set[str]] = WeakKeyDictionary()


def may_be_fast(model: PreTrainedModel) -> bool:
    return model.device.type == "cuda" or on_cpu(model)


def on_cpu(model: PreTrainedModel) -> bool:
    return model.device.type == "cpu"


def say_why(model: PreTrainedModel, reason: object) -> None:
    """Once for each model and reason."""
    if may_be_fast(model) and str(reason) not in (said := _said.setdefault(model, set())):
        said.add(str(reason))
        _log.warning("decoding takes transformers' own loop, which is slower: %s", reason)


@torch.inference_mode(False)
@torch.no_grad()
def decoders_of(model: PreTrainedModel, first: Prompt | None = None) -> Decoders:
    """`first` is the prompt that is about to run, whose kernels can compile beside the others.

    Raises:
        NotCapturable: The model has hooks or the like, which only transformers' own loop would run.
    """
    summary = signature(model)
    with _DESCRIBING:
        if model not in _kept or _kept[model].summary != summary:
            forget(model)
            _kept[model] = Decoders(model, summary, first)
        return _kept[model]


def forget(model: PreTrainedModel) -> None:
    _kept.pop(model, None)


@torch.no_grad()
def decoding_path(model: PreTrainedModel) -> DecodingPath:
    try:
        if not may_be_fast(model):
            raise graph.NotCapturable(f"the model is on {model.device}, neither a GPU nor the CPU")
        if not (decoders := decoders_of(model)).not_fused:
            return DecodingPath("fused", "")
        decoders.give_back(
            decoders.start(model, Prompt.of(torch.zeros((1, 2), dtype=torch.int64, device=model.device)))[0]
        )
        return DecodingPath("graph", decoders.not_fused)
    except graph.NotCapturable as reason:
        return DecodingPath("eager", str(reason))
