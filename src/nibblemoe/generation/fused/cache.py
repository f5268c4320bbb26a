"""The caches of a batch. They grow, and a graph finds their memory through a table, so it is captured only once."""

from collections.abc import Sequence

import torch

from nibblemoe.generation.decoder import KeysAndValues, LayerState, Recurrence
from nibblemoe.generation.description import Description
from nibblemoe.kernels.block import DeltaHeads, Heads

_LEAST_GROWTH = 256  # slots


class AttentionCache:
    """Keys and values [2, B, KV, room, D] from slot `base` on. With a `window`, older ones go whenever it grows."""

    def __init__(self, heads: Heads, batch: int, like: torch.Tensor, window: int):
        self.rows, self.base, self.window = like.new_empty((2, batch, heads.kv_heads, 0, heads.size)), 0, window

    def reserve(self, length: int, needed: int, wanted: int) -> None:
        """If the slots up to `needed` do not fit, move to room for those up to `wanted`."""
        if needed <= self.base + self.rows.shape[3]:
            return
        kept = self._visible(length)
        self.base = length - kept.shape[3]
        self.rows = kept.new_empty((*kept.shape[:3], wanted - self.base, kept.shape[4]))
        if length:
            self.rows[:, :, :, : kept.shape[3]] = kept

    def table_row(self) -> list[int]:
        return [self.rows.data_ptr(), self.rows.shape[3], self.base, 0]

    def load(self, state: LayerState, length: int) -> None:
        self.rows, self.base = torch.stack(state).to(self.rows), length - state[0].shape[2]

    def state(self, length: int) -> KeysAndValues:
        return KeysAndValues(*self._visible(length))

    def _visible(self, length: int) -> torch.Tensor:
        first = max(length - self.window + 1, self.base) if self.window else self.base
        return self.rows[:, :, :, first - self.base : length - self.base]


class DeltaCache:
    """The state, and the convolution's last inputs [B, taps, channels], with that of slot s in row s % taps."""

    def __init__(self, heads: DeltaHeads, batch: int, like: torch.Tensor):
        self.states = like.new_zeros((batch, heads.value_heads, heads.key_size, heads.value_size), dtype=torch.float32)
        self.history = like.new_zeros((batch, heads.taps, heads.channels))

    def table_row(self) -> list[int]:
        return [self.states.data_ptr(), self.history.data_ptr(), 0, 0]

    def inputs(self, length: int) -> torch.Tensor:
        """The history, oldest first."""
        return self.history.roll(-length, 1)

    def set_inputs(self, inputs: torch.Tensor, length: int) -> None:
        self.history.copy_(inputs.roll(length, 1))

    def load(self, state: LayerState, length: int) -> None:
        self.set_inputs(state[0].mT, length)
        self.states.copy_(state[1])

    def state(self, length: int) -> Recurrence:
        return Recurrence(self.inputs(length).mT, self.states)


def _kept(own: int, wanted: int | None) -> int:
    return own if wanted is None else own and wanted and max(own, wanted)


class Caches:
    """Of all layers. `table` and `progress` belong to the decoder, whose graph reads them.

    Args:
        windows: For each layer, how many of the latest slots must be kept, or 0 for all; by default its own window.
        most: The length at which the sequences end, if it is known.
    """

    def __init__(
        self, description: Description, table: torch.Tensor, progress: torch.Tensor,
        windows: Sequence[int] | None = None, most: int | None = None,
    ):  # fmt: skip
        self.table, self.progress, self.length, self._room, self._most = table, progress, 0, -1, most
        batch, like = len(progress), description.embedding
        self.layers = [
            AttentionCache(heads, batch, like, _kept(heads.window, windows[index] if windows else None))
            if isinstance(heads := block.mixer.heads, Heads)
            else DeltaCache(heads, batch, like)
            for index, block in enumerate(description.blocks)
        ]

    def load(self, states: Sequence[LayerState], length: int) -> None:
        for layer, state in zip(self.layers, states, strict=True):
            layer.load(state, length)
        self.length, self._room = length, -1

    def reserve(self, tokens: int, later: int = 0) -> None:
        """Room for `tokens` more slots now, and for `later` ones after them where a layer keeps all."""
        if (needed := self.length + tokens) <= self._room:
            return
        self._room = needed + later + max(_LEAST_GROWTH, (needed + later) // 32)
        self._room = max(min(self._room, self._most or self._room), needed)
        growing = [layer for layer in self.layers if isinstance(layer, AttentionCache)]
        for layer in growing:
            layer.reserve(self.length, needed, min(self._room, needed + _LEAST_GROWTH) if layer.window else self._room)
        self._room = min((layer.base + layer.rows.shape[3] for layer in growing), default=self._room)
        self.table.copy_(torch.tensor([layer.table_row() for layer in self.layers], device="cpu"))
