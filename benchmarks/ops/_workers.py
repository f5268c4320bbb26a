"""Rows compiled side by side in several processes, which then take turns on the GPU to be timed."""

import multiprocessing
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection

import torch

from benchmarks.ops.harness import Result, Row, WrongResult, measure


def selected_rows(names: list[str], match: str) -> list[Row]:
    return [
        row for name in names for row in import_module(f"benchmarks.ops.{name}").rows() if re.search(match, row.name)
    ]


def outcome(row: Row) -> Result | WrongResult:
    try:
        return measure(row)
    except WrongResult as error:
        return error


def _compile(row: Row) -> None:
    with suppress(torch.OutOfMemoryError):  # from sharing the GPU; the row then compiles in its turn
        inputs = row.inputs()
        row.baseline(*inputs)
        row.ours(*inputs)
        torch.cuda.synchronize()


def _work(names: list[str], match: str, share: slice, pipe: Connection) -> None:
    import_module("torch._inductor.config").compile_threads = 1
    rows = selected_rows(names, match)[share]
    for row in rows:
        _compile(row)
        torch.cuda.empty_cache()
    pipe.send("compiled")
    for row in rows:
        pipe.recv()
        found = outcome(row)
        torch.cuda.empty_cache()
        pipe.send(found)
    pipe.poll(None)  # until the caller is done: closing a context could disturb the timing of another


def outcomes(names: list[str], match: str, jobs: int) -> Iterator[Result | WrongResult]:
    """A worker that dies prints why, and gives EOFError here."""
    count = len(selected_rows(names, match))
    context, pipes = multiprocessing.get_context("forkserver"), []
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that no import initialises CUDA before a fork
    context.set_forkserver_preload([__name__, "torch._dynamo", "triton"])
    for job in range(min(jobs, count)):
        ours, theirs = context.Pipe()
        context.Process(target=_work, args=(names, match, slice(job, None, jobs), theirs), daemon=True).start()
        theirs.close()
        pipes.append(ours)
    for pipe in pipes:
        pipe.recv()
    for index in range(count):
        pipes[index % jobs].send("measure")
        yield pipes[index % jobs].recv()
