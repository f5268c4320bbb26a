"""Running compiled code on PyTorch's own threads, so that there is no second pool to compete with them."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import torch

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_forked = threading.local()  # only the thread that forked has a `stand_in`, and only in the child


@cache
def parallel_for() -> Any:
    """`torch_parallel_for(begin, end, grain, function, job)` of PyTorch's stable C interface. It frees the GIL."""
    function = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__).torch_parallel_for
    function.argtypes, function.restype = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_void_p], ctypes.c_int32
    return function


def fork_safe(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """GNU OpenMP keeps a team for each thread, and the thread that forked would wait for its lost team for ever."""

    @wraps(function)
    def safe(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        stand_in = getattr(_forked, "stand_in", None)
        if stand_in is None or (threads := torch.get_num_threads()) == 1:
            return function(*arguments, **keywords)

        def run() -> _Result:
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
            with torch.no_grad():
                return function(*arguments, **keywords)

        return stand_in.submit(run).result()

    return safe


@fork_safe
def on_threads(function: int, job: ctypes.Array, threads: int) -> None:
    """Call the C function `function(thread, _, job)` on up to `threads` threads, each with its own `thread`."""
    if parallel_for()(0, threads, 1, function, job):
        raise RuntimeError(f"PyTorch could not run the CPU kernel on {threads} threads")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_forked, "stand_in", ThreadPoolExecutor(1)))
