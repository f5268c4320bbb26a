"""The timers that only the benchmarks use."""

import statistics
import time
from collections.abc import Sequence

import torch

from nibblemoe.measure.timing import Thunk, graph_microseconds


def eager_microseconds(calls: Sequence[Thunk], rounds: int = 15) -> float:
    """Wall time on the current GPU, host time included: the calls back to back, then one wait for the device."""
    times = []
    for _ in range(1 + rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for call in calls:
            call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) * 1e6 / len(calls)


def sustained_teraflops(device: torch.device) -> float:
    """A GPU's dense bfloat16 rate over some 0.2 s. `measure_ceilings` ends before the power limit lowers the clock."""
    with torch.cuda.device(device):
        square = torch.randn(8192, 8192, dtype=torch.bfloat16, device=device)
        return 2 * len(square) ** 3 / graph_microseconds([lambda: square @ square] * 21) / 1e6
