"""Many tensors in one read, and reads that run in threads ahead of their use."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from nibblemoe.checkpoint.io.opened import OpenedFile
from nibblemoe.checkpoint.io.tensors import Entry

_THREADS = 4


class Run(NamedTuple):
    """`size` bytes of a tensor from its byte `start`, and where in a buffer they go."""

    entry: Entry
    start: int
    size: int
    place: int


class Job(NamedTuple):
    size: int  # the bytes that its result holds
    run: Callable[[], Any]


def batch_size(total: int, device: torch.device) -> int:
    """The bytes to read at a time for `total` bytes of weights. Packing them takes a few times as many again.

    The limit is cache-sized on a CPU, and launch-sized on a GPU.
    """
    return min(max(total // 128, 1 << 19), 1 << (25 if device.type == "cuda" else 21))


def host_buffer(size: int, device: torch.device) -> torch.Tensor:
    """For bytes on their way to `device`. PyTorch keeps pinned memory that is freed, and gives it out again."""
    if device.type != "cuda":
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    with torch.cuda.device(device):
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def read_runs(runs: Iterable[Run], buffer: torch.Tensor) -> None:
    """Runs that are neighbours in a file take one system call, whatever their order here."""
    memory, files = buffer.numpy().data, dict[OpenedFile, tuple[Entry, list[tuple[int, int, int]]]]()
    for entry, start, size, place in runs:
        if (file := entry.verbatim) is None:
            memory[place : place + size] = entry.read().reshape(-1).view(torch.uint8).numpy().data[start : start + size]
        else:
            files.setdefault(file, (entry, []))[1].append((entry.position + start, place, size))
    for file, (first, spans) in files.items():
        file.read_into(((at, memory[place : place + size]) for at, place, size in sorted(spans)), str(first))


def read_ahead(jobs: Iterable[Job], size: int) -> Generator[Any, None, None]:
    """The results in order, while a few batches of `size` bytes are read behind them. Close it to stop the threads."""
    jobs, pending, held = iter(jobs), deque[tuple[int, Future[Any]]](), 0
    with ThreadPoolExecutor(_THREADS, "nibblemoe-read") as pool:
        for job in itertools.chain(jobs, [None]):
            if job is not None:
                pending.append((job.size, pool.submit(job.run)))
                held += job.size
            while pending and (job is None or (len(pending) > 1 and held > _THREADS * size)):
                held -= pending[0][0]
                yield pending.popleft()[1].result()
