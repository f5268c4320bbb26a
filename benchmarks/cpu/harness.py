"""The peer's settings, and timing in turns, so that whatever else the machine does slows all contenders alike."""

import itertools
import statistics
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch

from nibblemoe.measure.timing import Thunk

ROUNDS = 7
_TURN_SECONDS = 0.05


class Setting(NamedTuple):
    """A way to run transformers in bf16. oneDNN is on by default, and on some processors is slow on a single row."""

    experts: str
    onednn: bool

    def __str__(self) -> str:
        return f"{self.experts}, oneDNN {'on' if self.onednn else 'off'}"

    def applied(self) -> AbstractContextManager:
        return torch.backends.mkldnn.flags(enabled=self.onednn, allow_tf32=None)


SETTINGS = [Setting(experts, onednn) for onednn in (True, False) for experts in ("eager", "grouped_mm", "batched_mm")]


def seconds_in_turns(contenders: Mapping[str, Sequence[Thunk]], rounds: int = ROUNDS) -> dict[str, float]:
    """The median time of a call. Each contender goes round its calls, so that none finds its weights in a cache."""
    cycles = {name: itertools.cycle(calls) for name, calls in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for calls in cycles.values():
        next(calls)()
    for _, (name, calls) in itertools.product(range(rounds), cycles.items()):
        end = time.perf_counter() + _TURN_SECONDS
        while (start := time.perf_counter()) < end:
            next(calls)()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_heading(*cells: str) -> None:
    print_row(*cells)
    print("|---" + "|--:" * (len(cells) - 1) + "|")
