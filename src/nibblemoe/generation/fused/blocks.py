"""The order of a description's kernels. Each device has its own kind of `Pass`, which launches them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from nibblemoe.generation.description import Attention, Block, DeltaNet, Description, Linear, Routed
from nibblemoe.generation.fused.cache import Caches
from nibblemoe.kernels.block import Input
from nibblemoe.kernels.tuning.decode import MOST_TOKENS
from nibblemoe.layers.adapted import run_adapted
from nibblemoe.ops import route


class Projected(NamedTuple):
    residual: torch.Tensor  # the input's sum
    finished: torch.Tensor  # the rows that were multiplied, if they were to be kept
    outs: list[torch.Tensor]


@dataclass
class Pass(ABC):
    """Some new tokens of each sequence, as rows [B T, ...], on their way through the blocks."""

    description: Description
    caches: Caches
    stepping: bool  # one token each, whose place only the device knows
    cos_sin: torch.Tensor = None  # type: ignore[assignment]

    def all_blocks(self, stream: Input) -> Input:
        for index, block in enumerate(self.description.blocks):
            stream = self.feed_forward(block, self.mix(index, stream))
        return stream

    def mix(self, index: int, stream: Input) -> Input:
        block = self.description.blocks[index]
        mixer = block.mixer
        x, _, outs = self.project(stream._replace(norm=block.mixer_norm), mixer.inputs)
        mixed = self._attend(index, mixer, outs) if isinstance(mixer, Attention) else self._recur(index, mixer, outs)
        (delta,) = self.project(Input(mixed), [mixer.output]).outs
        return Input(x, delta, multiplier=self.description.residual_multiplier)

    def feed_forward(self, block: Block, stream: Input, routing: list[torch.Tensor] | None = None) -> Input:
        """For checks, `routing` may hold the experts to take. It then gains their weights, and the router's choice."""
        routed, mlp, deltas, gate = block.routed, block.mlp, [], None
        layers = [*([routed.router] if routed else []), *(mlp.inputs if mlp else [])]
        x, normed, outs = self.project(stream._replace(norm=block.mlp_norm), layers, wide=int(bool(routed)), keep=True)
        if mlp:
            first, up, *rest = outs[bool(routed) :]
            deltas = self.project(Input(first, up, activation=mlp.activation), [mlp.output]).outs
            gate = rest[0] if rest else None
        if routed:
            ids, weights = self._route(routed, outs[0])
            if routing:
                own, (ids, weights) = ids, self._route(routed, outs[0], routing[0])
                routing += [weights, own]
            deltas = [self._experts(routed, normed, ids, weights), *deltas]
        shared = deltas[1] if deltas[1:] else None
        return Input(x, deltas[0], shared, gate, self.description.residual_multiplier)

    def logits(self, stream: Input) -> torch.Tensor:
        """Float32 [B, V], from each sequence's last token."""
        model, batch = self.description, len(self.caches.progress)
        given = self._last_tokens(stream._replace(norm=model.norm))
        logits = self.project(given, [model.head], wide=1, few=batch <= MOST_TOKENS).outs[0].float()
        if model.logits_divisor != 1:
            self._call(partial(logits.div_, model.logits_divisor))
        return logits

    def total(self, stream: Input) -> torch.Tensor:
        """The residual stream, summed."""
        return self.project(stream, []).residual

    @abstractmethod
    def embed(self, tokens: torch.Tensor, positions: torch.Tensor | None) -> Input:
        """It sets `cos_sin`. Without `positions` it is a step, and advances the progress."""

    @abstractmethod
    def project(
        self, given: Input, layers: Sequence[Linear], *, wide: int = 0, keep: bool = False,
        few: bool | None = None,
    ) -> Projected:  # fmt: skip
        """Multiply by several layers, in as few launches as their formats allow.

        Args:
            wide: How many of them, from the first, may give float32.
            keep: Give the finished rows too.
            few: Use GEMVs. By default, a step of few sequences does.
        """

    @abstractmethod
    def _attend(self, index: int, mixer: Attention, qkv: list[torch.Tensor]) -> torch.Tensor: ...

    @abstractmethod
    def _recur(self, index: int, mixer: DeltaNet, projected: list[torch.Tensor]) -> torch.Tensor: ...

    def _route(self, routed: Routed, logits: torch.Tensor, ids: torch.Tensor | None = None) -> Sequence[torch.Tensor]:
        """The ids, which may be given, and their weights."""
        return route(logits, routed.top_k, **routed.rule, ids=ids)

    def _experts(self, routed: Routed, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        if routed.updates:
            return run_adapted(routed.experts, routed.updates, x, ids, weights)
        return routed.experts(x, ids, weights)

    def _call(self, function: Callable[[], object]) -> None:
        """An operation of PyTorch's, in its turn."""
        function()

    def _last_tokens(self, stream: Input) -> Input:
        return stream if len(stream.x) == len(self.caches.progress) else self.rows_at(stream, -1)

    def rows_at(self, stream: Input, token: int) -> Input:
        """Those of one token of each sequence."""
        batch = len(self.caches.progress)
        tensors = {name: each for name, each in stream._asdict().items() if isinstance(each, torch.Tensor)}
        rows: dict[str, Any] = {
            name: each.unflatten(0, (batch, -1))[:, token].clone() for name, each in tensors.items()
        }
        return stream._replace(**rows)
