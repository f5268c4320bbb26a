"""A decoding step as one CUDA graph.

A graph replays kernels and no Python. So the step must never wait for the GPU, and all that changes from one token
to the next must lie in tensors that stay where they are. Both are checked before the capture.
"""

import itertools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from nibblemoe.ops.cache import noting_turns

_Result = TypeVar("_Result")
aten = torch.ops.aten
_WAITING = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe
ONE_CAPTURE = threading.Lock()  # PyTorch's limit for a process


class NotCapturable(Exception):
    """Says why a model's step cannot be a graph."""


def one_gpu(model: nn.Module) -> torch.device:
    device, *others = {tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())}
    if others or device.type != "cuda":
        raise NotCapturable(f"the model is on {' and '.join(sorted(map(str, [device, *others])))}, not on one GPU")
    return device


class NoWaiting(TorchDispatchMode):
    """Refuses what waits for a GPU: reading a value, a shape that depends on one, and a copy to or from the host.

    It acts on its own thread, where `torch.cuda.set_sync_debug_mode` would make the whole process fail.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        elif op.overloadpacket in (aten._to_copy, aten.copy_):
            waits = any(isinstance(value, torch.Tensor) and value.device != result.device for value in args)
        else:
            waits = any(tag in op.tags for tag in _WAITING)
        if waits or op is aten.lift_fresh.default:  # which is `torch.tensor`
            raise NotCapturable(f"its code waits for the GPU in every step, at {op}")
        return result


class Scratch:
    """The memory of graphs that never run at once, and whose results are used before the next one runs."""

    def __init__(self, device: torch.device):
        self._device = device

    @cached_property
    def stream_and_pool(self) -> tuple[torch.cuda.Stream, Any]:
        """cuBLAS keeps a workspace for each stream."""
        return torch.cuda.Stream(self._device), torch.cuda.graph_pool_handle()


def capture(step: Callable[[], _Result], device: torch.device, scratch: Scratch | None = None) -> Callable[[], _Result]:
    """What replays `step`, which must have passed `NoWaiting`: CUDA does not recover from a wait in a capture."""
    with ONE_CAPTURE, torch.cuda.device(device):
        graph, (stream, pool) = torch.cuda.CUDAGraph(), (scratch or Scratch(device)).stream_and_pool
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # libraries set up a stream, and the compiler does its work, on first use
        try:
            with noting_turns() as turns, torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                result = step()
        except RuntimeError as error:
            if "Cannot copy between CPU and CUDA" not in str(error):
                raise
            raise NotCapturable("one of its operations copies to or from the host in every step") from error

    def replay() -> _Result:
        with ExitStack() as stack:
            for turn in turns.values():  # at caches of experts
                stack.enter_context(turn())
            graph.replay()
        return result

    return replay
