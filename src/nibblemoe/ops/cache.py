"""A pool of slots on a GPU, shared by layers whose experts lie in pinned host memory.

A call gets its experts in one of two ways, and the usual kernels then find them through a table of slots:

    fetch    the device looks them up, evicts the least recently used and copies the absent ones. It needs no host
    stream   for a batch that wants nearly all: the copy engine brings the next layer's absent experts during this one,
             into two buffers that are borrowed from the end of the pool, so that a prompt evicts nothing else
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from itertools import groupby
from typing import Any, NamedTuple

import torch

from nibblemoe.ops.library import gpu_kernels
from nibblemoe.ops.pinned import Pinned

# Pairs an expert, on average, from which a batch is streamed. Real text then wants 95% of the experts (in Granite), and
# streaming them all takes as long as fetching 90%.
STREAMED_PAIRS = 16

Turn = Callable[[], AbstractContextManager[Any]]
_captured: ContextVar[dict[int, Turn] | None] = ContextVar("captured", default=None)


@contextmanager
def noting_turns() -> Iterator[dict[int, Turn]]:
    """For the capture of a CUDA graph. Its replays must run within each of the turns that this gives."""
    token = _captured.set(turns := dict[int, Turn]())
    try:
        yield turns
    finally:
        _captured.reset(token)


def fewest_slots(layers: int, experts: int) -> int:
    return min(layers, 2) * experts


class Counts(NamedTuple):
    """Of the calls that were fetched for."""

    pairs: int = 0
    absent: int = 0  # pairs whose expert was not on the card
    copied_bytes: int = 0


class _Sweep(NamedTuple):
    """A streamed batch on its way through the layers."""

    slots: torch.Tensor  # [layers, E]: an expert's own slot, or else its place in a buffer
    absent: list[list[bool]]
    coming: int  # the layer whose copies were started last


class ExpertCache:
    @torch.inference_mode(False)
    def __init__(self, layers: Sequence[tuple[Pinned, ...]], slots: int):
        """Each layer has the weights of its two GEMMs. `slots` is at least `fewest_slots`."""
        like = [each.mapped for each in layers[0]]
        self.device, self.experts = like[0].device, len(like[0])
        self.layers = list(layers)  # one that has been released is empty
        self.slots = min(slots, total := len(layers) * self.experts)
        self.pool = tuple(each.new_empty((self.slots, *each.shape[1:])) for each in like)
        self._streams = self.slots < total
        self._kept = self.slots - 2 * self.experts * self._streams  # the slots before the buffers
        self._kernels = gpu_kernels("moe.cache")
        self._tables = self._kernels.Tables(
            like[0].new_full((len(layers), self.experts), -1, dtype=torch.int32),
            like[0].new_full((self.slots,), -1, dtype=torch.int32),
            like[0].new_zeros(self.slots, dtype=torch.int64),
            like[0].new_zeros(4, dtype=torch.int64),
            like[0].new_zeros(2 * self.experts + 1, dtype=torch.int32),
        )
        self._sweep: _Sweep | None = None
        self._lock = threading.RLock()
        self._copies, self._copied, self._used = torch.cuda.Stream(self.device), torch.cuda.Event(), torch.cuda.Event()
        self.refill()

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.pool)

    def counts(self) -> Counts:
        with self.turn():
            _, pairs, absent, copied = self._tables.counts.tolist()
        return Counts(pairs, absent, copied * self.nbytes // self.slots)

    def streams(self, pairs: int) -> bool:
        return self._streams and pairs >= STREAMED_PAIRS * self.experts

    def refill(self) -> None:
        """Start again with an equal share of each layer, older than anything that a look-up brings."""
        with self.turn():
            tables, count = self._tables, len(self.layers)
            tables.slot_of.fill_(-1)
            tables.owners.fill_(-1)
            tables.stamps.fill_(-1)
            for layer in (index for index, weights in enumerate(self.layers) if weights):
                start, stop = self._kept * layer // count, self._kept * (layer + 1) // count
                expert = torch.arange(stop - start, device=self.device)
                self._copy(layer, 0, stop - start, start)
                tables.slot_of[layer, : stop - start] = start + expert
                tables.owners[start:stop] = layer * self.experts + expert
                tables.stamps[start:stop] = 0

    def reload(self, layer: int) -> None:
        """After that layer's weights have changed."""
        with self.turn():
            for expert, slot in enumerate(self._tables.slot_of[layer].tolist()):
                if slot >= 0:
                    self._copy(layer, expert, expert + 1, slot)

    def release(self, layer: int) -> None:
        with self.turn():
            self.layers[layer] = ()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Work that may change any slot. It follows all earlier work on the pool, of whichever thread and stream."""
        with self._in_order() as stream:
            if self._sweep is not None:
                stream.wait_event(self._copied)
                self._sweep = None
            yield

    @contextmanager
    def holding(self, layer: int, ids: torch.Tensor) -> Iterator[torch.Tensor]:
        """Gives the slots [E] in which kernels that are launched within find the experts that `ids` name."""
        with torch.cuda.device(self.device):
            if torch.cuda.is_current_stream_capturing():
                if (turns := _captured.get()) is None:
                    self._streams = False  # the caller's own graph may be replayed in the middle of a sweep
                else:
                    turns[id(self)] = self.turn
                yield self._fetch(layer, ids)
            elif self.streams(ids.numel()):
                with self._in_order() as stream:
                    yield self._stream(layer, stream)
            else:
                with self.turn():
                    yield self._fetch(layer, ids)

    @contextmanager
    def _in_order(self) -> Iterator[torch.cuda.Stream]:
        with self._lock:
            (stream := torch.cuda.current_stream(self.device)).wait_event(self._used)
            try:
                yield stream
            finally:
                self._used.record(stream)

    def _fetch(self, layer: int, ids: torch.Tensor) -> torch.Tensor:
        mapped = tuple(each.mapped for each in self.layers[layer])
        gpu_kernels("runtime.launch").run(self._kernels.fetch, ids.contiguous(), layer, self._tables, mapped, self.pool)
        return self._tables.slot_of[layer]

    def _stream(self, layer: int, stream: torch.cuda.Stream) -> torch.Tensor:
        stream.wait_event(self._copied)
        if self._sweep is None or self._sweep.coming != layer:
            self._sweep = self._prefetch(self._start_sweep(), layer, stream)
            stream.wait_event(self._copied)
        sweep = self._sweep
        sweep.slots.record_stream(stream)
        self._sweep = self._prefetch(sweep, layer + 1, stream) if layer + 1 < len(self.layers) else None
        return sweep.slots[layer]

    def _start_sweep(self) -> _Sweep:
        """Empty the buffers, and wait for the device to learn what else is absent."""
        tables = self._tables
        tables.slot_of.masked_fill_(tables.slot_of >= self._kept, -1)
        tables.owners[self._kept :], tables.stamps[self._kept :] = -1, -1
        absent = tables.slot_of < 0
        place = torch.arange(absent.numel(), dtype=torch.int32, device=self.device).view_as(absent) % (2 * self.experts)
        return _Sweep(torch.where(absent, self._kept + place, tables.slot_of), absent.tolist(), -1)

    def _prefetch(self, sweep: _Sweep, layer: int, stream: torch.cuda.Stream) -> _Sweep:
        """Its buffer is free once the kernels that are on `stream` so far have run."""
        self._copies.wait_stream(stream)
        with torch.cuda.stream(self._copies):
            start = 0
            for absent, run in groupby(sweep.absent[layer]):
                stop = start + len(list(run))
                if absent:
                    self._copy(layer, start, stop, self._kept + layer % 2 * self.experts + start)
                start = stop
            self._copied.record()
        for each in self.pool:
            each.record_stream(self._copies)
        return sweep._replace(coming=layer)

    def _copy(self, layer: int, start: int, stop: int, slot: int) -> None:
        for pool, weights in zip(self.pool, self.layers[layer], strict=False):
            pool[slot : slot + stop - start].copy_(weights.host[start:stop], non_blocking=True)
