"""Wall time, since a backward pass waits for the device and so cannot be a CUDA graph."""

import statistics
import time
from collections.abc import Callable

import torch


def seconds(run: Callable[[], object], repeats: int) -> float:
    """The median, after a first call that compiles."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        run()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])
