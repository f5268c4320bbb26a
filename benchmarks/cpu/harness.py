"""Timing in turns, so that whatever else the machine does slows all contenders alike."""

import itertools
import statistics
import time
from collections.abc import Mapping, Sequence

from nibblemoe.measure.timing import Thunk

ROUNDS = 7
_TURN_SECONDS = 0.05


def seconds_in_turns(contenders: Mapping[str, Sequence[Thunk]]) -> dict[str, float]:
    """The median time of a call. Each contender goes round its calls, so that none finds its weights in a cache."""
    cycles = {name: itertools.cycle(calls) for name, calls in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for calls in cycles.values():
        next(calls)()
    for _, (name, calls) in itertools.product(range(ROUNDS), cycles.items()):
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
