"""Fill the compilers' disk caches from several processes that share the card, since one would compile for minutes."""

import itertools
import sys
from multiprocessing.sharedctypes import Synchronized
from typing import NamedTuple

import torch

from benchmarks import contenders
from benchmarks.suites import SHAPES
from benchmarks.worker import DEVICE, ranks_of, reason
from nibblemoe.measure.inputs import random_calls, random_weights

COMPILED_FOR_EACH_COUNT = ("humming", "humming-grouped", "triton_kernels")  # of tokens, or nearly so


class Task(NamedTuple):
    shape: str
    contender: str
    calls: list[tuple[int, str]]  # tokens and routing


def tasks(rows: list[dict]) -> list[Task]:
    """The long ones first; then the shapes in turn, so that few large ones are in memory at once."""
    calls: dict[tuple[str, str], dict[tuple[int, str], None]] = {}
    for row in rows:
        routing = "remote" if row["routing"] == "remote" else "uniform"  # skew changes no kernel
        for name in row["contenders"]:
            calls.setdefault((row["shape"], name), {})[row["tokens"], routing] = None
    whole = [Task(shape, name, list(keys)) for (shape, name), keys in calls.items()]
    # Marlin ships no code for Hopper: the driver compiles its PTX, all tiles at once, in half a minute.
    marlin = [task for task in whole if task.contender == "marlin"][:1]
    by_shape: dict[str, list[Task]] = {}
    for task in whole:
        if task.contender in COMPILED_FOR_EACH_COUNT:
            parts = [task._replace(calls=task.calls[start : start + 2]) for start in range(0, len(task.calls), 2)]
            by_shape.setdefault(task.shape, []).extend(parts)
    in_turn = [task for turn in itertools.zip_longest(*by_shape.values()) for task in turn if task is not None]
    return marlin + [task for task in whole if task.contender in contenders.OURS] + in_turn


def _run(task: Task) -> None:
    shape = SHAPES[task.shape]
    contender = contenders.build(task.contender, shape, random_weights(shape, DEVICE))
    torch.cuda.empty_cache()
    for tokens, routing in task.calls:
        (call,) = random_calls(shape, tokens, 1, routing, device=DEVICE)
        contender.bind(call, ranks_of(routing))()
    torch.cuda.synchronize()


@torch.no_grad()
def work_through(queue: list[Task], taken: Synchronized) -> None:
    """Take tasks until none is left. A failure is only noted here: the measurement meets it again and records it."""
    while True:
        with taken.get_lock():
            index = taken.value
            taken.value += 1
        if index >= len(queue):
            return
        task = queue[index]
        try:
            _run(task)
        except Exception as error:
            print(f"warm-up of {task.contender} on {task.shape}: {reason(error)}", file=sys.stderr, flush=True)
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            sys.exit(1)  # this process has lost CUDA; the others take the remaining tasks
        torch.cuda.empty_cache()
