"""A decoding step as one CUDA graph.

A graph replays kernels and no Python. So the step must never wait for the GPU, and all that changes from one token
to the next must lie in tensors that stay where they are. Both are checked before the capture.
"""

import itertools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn


class NotCapturable(Exception):
    """Says why a model's step cannot be a graph."""


def one_gpu(model: nn.Module) -> torch.device:
    device, *others = {tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())}
    if others or device.type != "cuda":
        raise NotCapturable(f"the model is on {' and '.join(sorted(map(str, [device, *others])))}, not on one GPU")
    return device


@contextmanager
def refusing_to_wait() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        except RuntimeError as error:
            if "synchronizing CUDA operation" not in str(error):
                raise
            raise NotCapturable("its code waits for the GPU in every step") from None
        finally:
            torch.cuda.set_sync_debug_mode(mode)


def capture(step: Callable[[], torch.Tensor], device: torch.device) -> Callable[[], torch.Tensor]:
    with torch.cuda.device(device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # libraries set up a stream, and the compiler does its work, on first use
        with torch.cuda.graph(graph, stream=stream):
            logits = step()

    def replay() -> torch.Tensor:
        graph.replay()
        return logits

    return replay
