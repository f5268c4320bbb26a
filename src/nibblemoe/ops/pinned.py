"""Host memory that a GPU can address.

PyTorch's pinned allocator rounds sizes up to a power of two, and gives no tensor through which a kernel could read the
memory. So the driver registers a mapping of ours.
"""

import ctypes
import mmap
import weakref
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import torch

_PORTABLE_AND_MAPPED = 3
_unused: list[tuple[torch.Tensor, torch.device]] = []


class CannotPin(RuntimeError):
    pass


class Pinned(NamedTuple):
    """Two tensors on the same host memory."""

    host: torch.Tensor
    mapped: torch.Tensor  # on the GPU as far as PyTorch knows. Kernels read it across the bus


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if code := getattr(_driver(), name)(*arguments):
        _driver().cuGetErrorString(code, ctypes.byref(text := ctypes.c_char_p()))
        raise CannotPin(f"{name} says {(text.value or b'').decode() or code}")


def _unpin(host: torch.Tensor, device: torch.device) -> None:
    """The collector may call it while a CUDA graph is captured, which a wait would break. Then a later call does."""
    _unused.append((host, device))
    while _unused and not torch.cuda.is_current_stream_capturing():
        host, device = _unused.pop()
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # a kernel may still be reading
            _driver().cuMemHostUnregister(ctypes.c_void_p(host.data_ptr()))


class _Registration:
    """It lasts as long as a tensor that was made from it."""

    def __init__(self, host: torch.Tensor, device: torch.device):
        address, mapped = ctypes.c_void_p(host.data_ptr()), ctypes.c_uint64()
        _call("cuMemHostRegister_v2", address, ctypes.c_size_t(len(host)), _PORTABLE_AND_MAPPED)
        weakref.finalize(self, _unpin, host, device).atexit = False
        _call("cuMemHostGetDevicePointer_v2", ctypes.byref(mapped), address, 0)
        described = {"shape": host.shape[:], "typestr": "|u1", "data": (mapped.value, False), "version": 2}
        self.__cuda_array_interface__ = described


@torch.inference_mode(False)
def pinned_copy(source: torch.Tensor) -> Pinned:
    """Of a contiguous tensor on a GPU.

    Raises:
        CannotPin: The system or the driver refuses.
    """
    try:
        memory = mmap.mmap(-1, source.nbytes, mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_DONTFORK)  # or a child would get a copy of every pinned page
    except OSError as error:
        raise CannotPin(f"mmap says {error.strerror}") from error
    with suppress(OSError):  # a kernel without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    host = torch.frombuffer(memory, dtype=torch.uint8)
    host[:: mmap.PAGESIZE] = 0  # on all threads, where the driver would touch the pages on one
    with torch.cuda.device(source.device):
        torch.cuda.synchronize()  # which also gives this thread the GPU's context
        mapped = torch.as_tensor(_Registration(host, source.device), device=source.device)
    host, mapped = (each.view(source.dtype).view(source.shape) for each in (host, mapped))
    return Pinned(host.copy_(source), mapped)
