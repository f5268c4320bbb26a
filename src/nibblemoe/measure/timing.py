"""Timers, a device's measured ceilings, and the floor that they put under a call.

A timer takes a list of calls with their arguments bound, and gives the median time of one in microseconds.
"""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from nibblemoe.measure.inputs import Call
from nibblemoe.measure.shapes import Shape

Thunk = Callable[[], object]

_MOST_CALLS = 24


def cold_copies(shape: Shape, device: torch.device) -> int:
    """How many copies of the weights to take in turn, so that no call finds its experts in a GPU's L2 cache."""
    wanted = 4 * torch.cuda.get_device_properties(device).L2_cache_size / shape.layer_bytes
    return next((copies for copies in (3, 6, 12) if copies >= wanted), _MOST_CALLS)


def routing_count(tokens: int, copies: int) -> int:
    """How many routings to average over. With few tokens, the number of experts touched varies from call to call."""
    return _MOST_CALLS if tokens <= 64 else copies


def graph_microseconds(calls: Sequence[Thunk], replays: int = 5) -> float:
    """Device time on the current GPU: the calls are one CUDA graph, and L2 is emptied before each replay."""
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    filler = torch.zeros(card.L2_cache_size, dtype=torch.float32, device="cuda")
    if torch.cuda.memory_reserved() > card.total_memory // 2:
        torch.cuda.empty_cache()  # the pools of earlier graphs, which cannot be released during a capture
    graph = _capture(calls)
    marks = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(1 + replays)]
    for start, end in marks:
        filler.sum()  # a read, so that no dirty line is left for the timed calls to write back
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in marks[1:]) * 1000 / len(calls)


def _capture(calls: Sequence[Thunk]) -> torch.cuda.CUDAGraph:
    """`torch.cuda.graph` without its emptying of the allocator, which takes longer than most measurements."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
        for call in calls:  # whatever is compiled or set up on first use
            call()
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    return graph


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """One for all captures, because the allocator and cuBLAS keep memory for each stream."""
    return torch.cuda.Stream(device)


def cpu_microseconds(calls: Sequence[Thunk], seconds: float = 0.5) -> float:
    """Wall time on the CPU: the calls in turn, three at least, until `seconds` have passed."""
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        calls[len(times) % len(calls)]()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


@dataclass(frozen=True)
class Ceilings:
    """Read bandwidth, and the rate of a dense product: in bfloat16, or on a CPU in float32 if that is faster."""

    gigabytes_per_second: float
    teraflops: float


def measure_ceilings(device: torch.device) -> Ceilings:
    if device.type == "cpu":
        data, square = torch.ones(2**27), torch.randn(512, 512)  # small, since some processors emulate bfloat16
        products = [functools.partial(torch.mm, each, each) for each in (square, square.bfloat16())]
        read, product = cpu_microseconds([data.sum], 0.1), min(cpu_microseconds([each], 0.1) for each in products)
    else:
        with torch.cuda.device(device):
            data = torch.randn(2**29, device=device)
            square = torch.randn(8192, 8192, dtype=torch.bfloat16, device=device)  # zeros would run faster
            read, product = graph_microseconds([data.sum] * 3), graph_microseconds([lambda: square @ square] * 3)
    return Ceilings(data.nbytes / read / 1e3, 2 * len(square) ** 3 / product / 1e6)


@dataclass(frozen=True)
class Work:
    """What a call cannot avoid: reading each routed expert once, and two operations a weight for each local id."""

    weight_bytes: float
    flop: float

    def floor_microseconds(self, ceilings: Ceilings) -> float:
        return max(self.weight_bytes / ceilings.gigabytes_per_second / 1e3, self.flop / ceilings.teraflops / 1e6)


def mean_work(shape: Shape, calls: Sequence[Call]) -> Work:
    local = [ids[ids >= 0] for ids in (call.ids.cpu() for call in calls)]
    experts, pairs = statistics.fmean(len(ids.unique()) for ids in local), statistics.fmean(map(len, local))
    return Work(experts * shape.expert_bytes, 2 * pairs * shape.expert_weights)
