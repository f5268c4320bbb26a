"""Wall time, with the host's share, as a training loop has it."""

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
