"""Decoding a batch on a GPU without waiting for it: the host learns of each token while the next step runs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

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
        device, choice = gpu_kernels("runtime.launch").launcher(like.get_device()), gpu_kernels("decode.choice")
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
            device.run([choice.choose(*given, self._buffer, self._length, report)])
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


def _mark(device: torch.device) -> Callable[[], None]:
    """What waits for the work so far."""
    return torch.cuda.current_stream(device).record_event().synchronize
