"""A described model as a decoder: prompts run kernel by kernel, and every step replays what was captured once."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch

from nibblemoe.generation.decoder import LayerState, Prompt
from nibblemoe.generation.description import Attention, Description
from nibblemoe.generation.fused.blocks import Pass
from nibblemoe.generation.fused.cache import Caches
from nibblemoe.kernels.block import LENGTH, POSITION, START, Input

TOKENS_AT_ONCE = 4096  # of a batch's prompts, which bounds the scratch memory


class FusedDecoder(ABC):
    """For batches of one size. It holds no cache between `release` and the next prompt."""

    @torch.inference_mode(False)  # its tensors outlive the call that made it
    def __init__(self, description: Description, batch: int):
        self.description, like = description, description.embedding
        self.tokens = like.new_zeros((batch, 1), dtype=torch.int64)  # that the next step takes
        self._progress = like.new_zeros((batch, 4), dtype=torch.int32)
        self._table = like.new_zeros((len(description.blocks), 4), dtype=torch.int64)
        self.forgets_steps = all(isinstance(block.mixer, Attention) for block in description.blocks)
        self._replay: Callable[[], torch.Tensor] | None = None
        self.caches: Caches = None  # type: ignore[assignment]
        self.can_rewind = False  # if set, `prefill` keeps every slot of a window

    @torch.inference_mode(False)
    @torch.no_grad()
    def prepare(self, prompt: Prompt) -> None:
        if self._replay is None:
            self.compile_for(prompt)
            self.reset(Prompt.of(self.tokens))
            self.caches.reserve(1)
            self._progress.zero_()
            self._replay = self._capture()

    @torch.no_grad()
    def start(self, prompt: Prompt) -> torch.Tensor:
        self.reset(prompt)
        return self._extend(prompt.tokens, prompt.positions)

    def prefill(self, tokens: torch.Tensor) -> torch.Tensor:
        prompt = Prompt.of(tokens)._replace(windows=[0] * len(self._table) if self.can_rewind else None)
        self.prepare(prompt)
        return self.start(prompt)

    @torch.no_grad()
    def resume(self, kept: int, tokens: torch.Tensor) -> torch.Tensor:
        """Go on with `tokens` from the first `kept` of the sequence, if it `can_rewind`."""
        self.caches.length = kept
        return self._extend(tokens, Prompt.of(tokens).positions + kept)

    def step(self, token: torch.Tensor) -> torch.Tensor:
        assert self._replay is not None
        if token is not self.tokens:
            self.tokens.copy_(token)
        self.caches.reserve(1)
        self.caches.length += 1
        return self._replay()

    def states(self, length: int) -> list[LayerState]:
        return [layer.state(length) for layer in self.caches.layers]

    def release(self) -> None:
        self.caches = None  # type: ignore[assignment]

    def reset(self, prompt: Prompt) -> None:
        """New caches, which hold the prompt's past."""
        self.release()
        self.caches = Caches(self.description, self._table, self._progress, prompt.windows, prompt.most)
        if prompt.past:
            self.caches.load(prompt.states, prompt.past)
        self._progress[:, START] = torch.tensor(prompt.starts, device="cpu")
        self._progress[:, LENGTH] = prompt.past

    def end_prompt(self, positions: torch.Tensor) -> None:
        self._progress[:, POSITION], self._progress[:, LENGTH] = positions[:, -1] + 1, self.caches.length

    def stepping(self) -> AbstractContextManager[None]:
        """What a step runs in."""
        return nullcontext()

    def compile_for(self, *prompts: Prompt) -> None:  # noqa: B027
        """Ahead of these prompts and their steps, where that is faster than on first use."""

    @abstractmethod
    def new_pass(self, stepping: bool) -> Pass: ...

    @abstractmethod
    def _capture(self) -> Callable[[], torch.Tensor]:
        """What takes a step from `tokens`, and gives its logits."""

    def _chunk(self) -> int:
        return max(TOKENS_AT_ONCE // len(self.tokens), 1)

    def _extend(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        caches, end = self.caches, self.caches.length + tokens.shape[1]
        for ids, places in zip(tokens.split(self._chunk(), 1), positions.split(self._chunk(), 1), strict=True):
            run = self.new_pass(stepping=False)
            stream = self._run_chunk(run, ids, places, later=end - caches.length - ids.shape[1])
            caches.length += ids.shape[1]
        self.end_prompt(positions)
        return run.logits(stream)

    def _run_chunk(self, run: Pass, tokens: torch.Tensor, positions: torch.Tensor, later: int) -> Input:
        """Through all blocks, with `later` more tokens to come. It need give only each sequence's last row."""
        self.caches.reserve(tokens.shape[1], later)
        return run.all_blocks(run.embed(tokens.contiguous(), positions.contiguous()))
