"""Rows compiled side by side in several processes, which then take turns on the GPU to be timed."""

import multiprocessing
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection

import torch

from benchmarks.ops.harness import Result, Row, WrongResult, measure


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


def _work(rows: Sequence[Row], pipe: Connection) -> None:
    torch._inductor.config.compile_threads = 1
    for row in rows:
        _compile(row)
        torch.cuda.empty_cache()
    pipe.send("compiled")
    for row in rows:
        pipe.recv()
        found = outcome(row)
        torch.cuda.empty_cache()
        pipe.send(found)
    pipe.recv()  # closing a context could disturb another's timing


def outcomes(rows: Sequence[Row], jobs: int) -> Iterator[Result | WrongResult]:
    """Workers are forked, so the caller must not have used the GPU. One that dies prints why, and gives EOFError."""
    import_module("torch._inductor.compile_fx")
    context, pipes = multiprocessing.get_context("fork"), []
    for job in range(jobs):
        ours, theirs = context.Pipe()
        context.Process(target=_work, args=(rows[job::jobs], theirs), daemon=True).start()
        theirs.close()
        pipes.append(ours)
    for pipe in pipes:
        pipe.recv()
    for index in range(len(rows)):
        pipes[index % jobs].send("measure")
        yield pipes[index % jobs].recv()
