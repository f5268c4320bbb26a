"""Decoding a batch. A GPU is not waited for: the host learns of each token while the next step runs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nibblemoe.generation import graph
from nibblemoe.generation.decoder import BatchDecoder
from nibblemoe.kernels.block import Draw
from nibblemoe.ops.library import gpu_kernels

_LEAST_ROOM = 1024


@dataclass
class Rules:
    """How tokens are chosen, and when sequences end. The functions take the sequences so far."""

    most: int  # the longest that they get
    stops: Sequence[int] = ()
    padding: int = 0  # what follows a sequence's end, if there are stops
    draw: Draw | None = None  # or else the best
    score: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None  # from logits, which it may overwrite
    ended: Callable[[torch.Tensor], torch.Tensor] | None = None  # [B]
    runs_ahead: bool = True  # a step may begin before it is known to be needed


class Batch:
    """Iterating gives each step's tokens [B] on the host. `sequences` then holds them all, after the prompts."""

    def __init__(self, decoder: BatchDecoder, prompts: torch.Tensor, logits: torch.Tensor, rules: Rules):
        self._decoder, self._logits, self._rules = decoder, logits, rules
        self._buffer, self._length = prompts, prompts.shape[1]

    @property
    def sequences(self) -> torch.Tensor:
        return self._buffer[:, : self._length]

    def __iter__(self) -> Iterator[torch.Tensor]:
        decoder, rules, logits, like = self._decoder, self._rules, self._logits, self._buffer
        choose = _choose_on_gpu if like.is_cuda else _choose_on_cpu
        stops, running, tokens = like.new_tensor(rules.stops), like.new_ones(len(like)), decoder.tokens
        report = torch.ones((3, len(like)), dtype=torch.int64, device="cpu", pin_memory=like.is_cuda)
        while True:
            scores, noise = (rules.score(self.sequences, logits) if rules.score else logits).float().contiguous(), None
            if rules.draw:
                with graph.ONE_CAPTURE:  # before torch 2.12, a capture takes over the GPU's random generator
                    noise = torch.empty_like(scores).exponential_()
            if self._length == self._buffer.shape[1]:
                room = min(self._length + max(self._length, _LEAST_ROOM), max(rules.most, self._length + 1))
                self._buffer = torch.cat([self._buffer, like.new_empty((len(like), room - self._length))], 1)
            given = scores, noise, rules.draw or Draw(), stops, rules.padding, running, tokens
            choose(*given, self._buffer, self._length, report)
            self._length += 1
            if rules.ended:
                running &= ~rules.ended(self.sequences)
                report[2].copy_(running, non_blocking=True)
            reported, last = _mark(like.device), self._length >= rules.most
            if rules.runs_ahead and not last:
                logits = decoder.step(tokens)
            reported()
            _, alive, unended = report.tolist()
            if -1 in alive:
                raise ValueError("no token can be drawn: the scores hold NaN or inf, or rule every token out")
            yield report[0].clone()
            if last or not any(map(min, alive, unended)):
                return
            if not rules.runs_ahead:
                logits = decoder.step(tokens)


def _choose_on_gpu(scores: torch.Tensor, *others: Any) -> None:
    launch = gpu_kernels("decode.choice").choose(scores, *others)
    gpu_kernels("runtime.launch").launcher(scores.get_device()).run([launch])


def _choose_on_cpu(
    scores: torch.Tensor, noise: torch.Tensor | None, draw: Draw, stops: torch.Tensor, padding: int,
    running: torch.Tensor, tokens: torch.Tensor, sequences: torch.Tensor, length: int, report: torch.Tensor,
) -> None:  # fmt: skip
    """What the GPU's kernel does, without the warpers. NumPy takes a fraction of PyTorch's time for it."""
    assert draw == Draw()
    merits, alive = (scores if noise is None else scores.softmax(-1) / noise).detach().numpy(), running.numpy()
    chosen = merits.argmax(1)
    failed = np.isnan(merits[:, 0]) & (noise is not None)
    if len(stops):
        chosen = np.where(alive, chosen, padding)
        alive &= (chosen[:, None] != stops.numpy()).all(1)
    tokens.numpy()[:, 0] = sequences.numpy()[:, length] = chosen
    report.numpy()[:2] = chosen, np.where(failed, -1, alive)


def _mark(device: torch.device) -> Callable[[], None]:
    """What waits for the work so far."""
    return torch.cuda.current_stream(device).record_event().synchronize if device.type == "cuda" else lambda: None
