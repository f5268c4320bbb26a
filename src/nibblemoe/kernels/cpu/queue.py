"""Where jobs go: a `Queue` runs each at once, and a `Program` keeps them, to run them all in one call."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from nibblemoe.kernels.cpu import jobs
from nibblemoe.kernels.cpu.choice import block_kernel
from nibblemoe.kernels.cpu.threads import on_threads

if TYPE_CHECKING:
    from nibblemoe.kernels.cpu.jit import Compiled

_WORK_A_THREAD = 1 << 17  # fewer multiplications than this do not repay waking a thread
_TASKS_A_THREAD = 4  # so that a thread that is held up leaves its share to the others


def allocate(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


class Queue:
    def __init__(self) -> None:
        self.threads = torch.get_num_threads()
        self.scratch = allocate(torch.float32, self.threads, jobs.THREAD_FLOATS)

    def empty(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return allocate(dtype, *shape)

    def tasks(self, work: int) -> int:
        """Into how many a job of that many multiplications is best cut."""
        return _TASKS_A_THREAD * threads if (threads := self._threads_for(work)) > 1 else 1

    def add(self, function: Compiled, job: NamedTuple, work: int = 0, *, beside: bool = False) -> None:
        """`beside` says that it needs nothing from the job before it, which may still be running."""
        on_threads(function.address, jobs.pack(job), self._threads_for(work))

    def call(self, function: Callable[[], object]) -> None:
        """For what has no compiled code."""
        function()

    def _threads_for(self, work: int) -> int:
        return max(1, min(self.threads, work // _WORK_A_THREAD))


class Program(Queue):
    """It keeps the tensors that its jobs name."""

    def __init__(self) -> None:
        super().__init__()
        self._team, self._kept = block_kernel("team.run"), list[Any]()
        self._jobs: list[tuple[int, bytes, bool]] = []
        self._calls: list[Callable[[], object]] = []

    def empty(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        self._kept.append(tensor := allocate(dtype, *shape))
        return tensor

    def add(self, function: Compiled, job: NamedTuple, work: int = 0, *, beside: bool = False) -> None:
        self._kept.append(job)
        self._jobs.append((function.address, bytes(jobs.pack(job)), beside))

    def call(self, function: Callable[[], object]) -> None:
        self._link()
        self._calls.append(function)

    def run(self) -> None:
        self._link()
        for call in self._calls:
            call()

    def _link(self) -> None:
        """The jobs so far as one image. They count their tasks in it, so each run starts from a fresh copy."""
        if not self._jobs:
            return
        image = bytearray(jobs.pack(jobs.Team(len(self._jobs), _sleep())))
        for function, job, beside in self._jobs:
            image += bytes(jobs.pack(jobs.Entry(0, function, len(job) // 8, beside))) + job
        memory = (ctypes.c_char * len(image)).from_buffer_copy(image)
        self._calls += (
            partial(ctypes.memmove, memory, bytes(image), len(image)),
            partial(on_threads, self._team.address, memory, self.threads),
        )
        self._jobs = []


@cache
def _sleep() -> int:
    """The address of a C function that gives the core up for a moment, when it is passed 0."""
    function = ctypes.CDLL("kernel32").Sleep if sys.platform == "win32" else ctypes.CDLL(None).usleep
    return ctypes.cast(function, ctypes.c_void_p).value or 0
