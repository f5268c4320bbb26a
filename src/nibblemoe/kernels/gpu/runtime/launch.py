"""Compiling and launching kernels.

A kernel is compiled for the types of its arguments and for its constants, never for the value of a size. So the
number of compilations does not grow with the batches seen, and launches built on meta tensors compile the very
binaries that will run, for any architecture and without a GPU.
"""

from __future__ import annotations

import os
import re
import subprocess
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime import driver
from triton.runtime.cache import triton_key
from triton.runtime.jit import JITCallable

from nibblemoe.kernels.gpu.runtime.pdl import Pdl
from nibblemoe.kernels.gpu.runtime.recording import Recording, preamble
from nibblemoe.kernels.tuning.device import Gpu, gpu_of
from nibblemoe.kernels.tuning.planner import is_overridden

_POINTERS = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.float8_e4m3fn: "*fp8e4nv",
    torch.uint8: "*u8",
    torch.int32: "*i32",
    torch.int64: "*i64",
}
_TRITON = tuple(map(int, triton.__version__.split(".")[:2]))
_MOST_RECORDINGS = 4096
_UNALIGNED = ("ids", "routing_weights", "slots")  # in any kernel
# Triton 3.6 imports every launcher under one name, so that threads which load them at once may get each other's.
_LOADING = threading.Lock()


class Launch(NamedTuple):
    """One kernel call. Its parameters are `arguments` (tensors, 32-bit numbers or None), `constants`, and a `Pdl`.

    Pointers are multiples of 16 bytes unless `unaligned` names them.
    """

    kernel: Any
    grid: tuple[int, int, int]
    warps: int
    arguments: tuple[Any, ...]
    constants: tuple[Any, ...]
    unaligned: tuple[str, ...] = ()
    stages: int = 3  # of the loops that Triton pipelines
    last: bool = False  # as in `Pdl`. A caller that follows this launch with another of ours can clear it
    registers: int | None = None  # the most for a thread
    shared_bytes: int = 0  # after those that Triton allocates

    def variant(self) -> tuple[Any, ...]:
        """Equal for launches that share a binary."""
        types = [getattr(argument, "dtype", argument is None) for argument in self.arguments]
        options = self.warps, self.unaligned, self.stages, self.last, self.registers, self.shared_bytes
        return id(self.kernel), self.constants, *options, *types


_Change = Callable[[list[Launch]], list[Launch]]
_changes: ContextVar[tuple[_Change, ...]] = ContextVar("changes", default=())


def cache_key(function: JITCallable) -> str:
    """Older Tritons give a key that depends on which helpers were hashed before, and so miss their own disk cache."""
    if function.hash is None:
        names, scope = function.fn.__code__.co_names, function.__globals__
        modules = [vars(module) for name in names if isinstance(module := scope.get(name), ModuleType)]
        for helper in (each.get(name) for each in (scope, *modules) for name in names):
            if isinstance(helper, JITCallable) and helper is not function:
                cache_key(helper)
    return function.cache_key


@cache
def start_hashing() -> Future[str]:
    """Before Triton first looks in its cache it hashes its own library, in each thread that has not seen the result."""
    pool = ThreadPoolExecutor(1)
    hashed = pool.submit(triton_key)
    pool.shutdown(wait=False)
    return hashed


def compile_launch(launch: Launch, gpu: Gpu) -> Any:
    """Where Triton is too old for the GPU, it compiles for an earlier one, and the driver assembles that PTX."""
    if gpu.arch == 110 and _TRITON < (3, 7):  # its ptxas does not know the name
        return compile_for_driver(launch, replace(gpu, arch=89, pdl=False), "sm_89")
    if gpu.arch == 121 and _TRITON < (3, 8) and launch.kernel.__name__ == "block_scaled_gemm":
        return compile_for_driver(launch, replace(gpu, arch=120), "sm_121a", ptx_version=88)
    return _compile(launch, gpu)


def compile_for_driver(launch: Launch, gpu: Gpu, target: str, **options: Any) -> Any:
    binary = _compile(launch, gpu, **options)
    binary.kernel = re.sub(r"(?m)^\.target \w+", f".target {target}", binary.asm["ptx"]).encode()
    return binary


def _compile(launch: Launch, gpu: Gpu, **options: Any) -> Any:
    cache_key(launch.kernel)
    names = launch.kernel.arg_names
    constants = dict(zip(names[len(launch.arguments) :], (*launch.constants, Pdl(gpu.pdl, launch.last)), strict=True))
    signature, alignment = dict.fromkeys(names, "constexpr"), {}
    for index, (name, argument) in enumerate(zip(names, launch.arguments, strict=False)):
        if argument is None:
            constants[name] = None
        elif isinstance(argument, int | float):
            signature[name] = "i32" if isinstance(argument, int) else "fp32"
        else:
            signature[name] = _POINTERS[argument.dtype]
            if name not in _UNALIGNED + launch.unaligned:
                alignment[index,] = [["tt.divisibility", 16]]
    source = (GluonASTSource if launch.kernel.is_gluon() else ASTSource)(launch.kernel, signature, constants, alignment)
    options |= {
        "num_warps": launch.warps,
        "num_stages": launch.stages,
        "enable_fp_fusion": True,
        "launch_pdl": gpu.pdl,
        "maxnreg": launch.registers,
    }
    target = GPUTarget("cuda", gpu.arch, 32)
    binary = triton.compile(source, target, options)
    if binary.metadata.num_warps == launch.warps and _spills(binary):  # specialised warps have a budget of their own
        # On some shapes ptxas spills a little to fit more programs on an SM. A stated limit stops it.
        binary = triton.compile(source, target, options | {"maxnreg": min(255, 2048 // launch.warps)})
    if launch.shared_bytes:
        binary.metadata = binary.metadata._replace(shared=binary.metadata.shared + launch.shared_bytes)
        binary.packed_metadata = make_backend(target).pack_metadata(binary.metadata)
    return binary


def _spills(binary: Any) -> bool:
    cubin = next(path for name, path in binary.metadata_group.items() if name.endswith(".cubin"))
    return "STACK:0 " not in subprocess.check_output(
        [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True
    )


class Launcher:
    """The binaries loaded on one GPU."""

    def __init__(self, index: int):
        self.index, self.gpu = index, gpu_of(torch.device("cuda", index))
        self._pdl = Pdl(self.gpu.pdl, False), Pdl(self.gpu.pdl, True)
        self._current_stream = driver.active.get_current_stream
        self.binaries: dict[tuple[Any, ...], Any] = {}
        self.recordings: dict[tuple[Any, ...], Recording] = {}

    def prepare(self, launches: Iterable[Launch]) -> None:
        """Compile what is missing, side by side: the compiler and ptxas run outside the interpreter's lock."""
        missing = {variant: launch for launch in launches if (variant := launch.variant()) not in self.binaries}
        if not missing:
            return
        start_hashing().result()
        with _LOADING, torch.cuda.device(self.index):
            with ThreadPoolExecutor(min(len(missing), os.cpu_count() or 1)) as pool:
                binaries = list(pool.map(self._compile, missing.values()))
            for (variant, launch), binary in zip(missing.items(), binaries, strict=True):
                binary[launch.grid]  # loads the module and its launcher
                self.binaries[variant] = binary

    def _compile(self, launch: Launch) -> Any:
        binary = compile_launch(launch, self.gpu)
        driver.active.launcher_cls(binary.src, binary.metadata)  # into Triton's cache, since it may need a C compiler
        return binary

    def run(self, launches: list[Launch]) -> None:
        for change in _changes.get():
            launches = change(launches)
        self._run(launches)

    def repeat(
        self, kind: tuple[Any, ...], given: Sequence[torch.Tensor | None], schedule: Callable[[], list[Launch]]
    ) -> None:
        """`run(schedule())`, for launches that differ only in the addresses of `given` among calls of one `kind`."""
        if _changes.get() or is_overridden() or self.index != torch.cuda.current_device():
            return self.run(schedule())
        if (recording := self.recordings.get(kind)) is None:
            if len(named := [id(each) for each in given if each is not None]) > len(set(named)):
                return self.run(schedule())  # a recording could not tell the two places of one tensor apart
            if len(self.recordings) >= _MOST_RECORDINGS:
                self.recordings.clear()
            recording = self.recordings[kind] = self._record(given, schedule())
        recording.run(given, self._current_stream(self.index))

    def _record(self, given: Sequence[torch.Tensor | None], launches: list[Launch]) -> Recording:
        self.prepare(launches)
        return Recording(
            given, [(self.binaries[each.variant()], each.grid, self._arguments(each)) for each in launches]
        )

    def _arguments(self, launch: Launch) -> tuple[Any, ...]:
        return *launch.arguments, *launch.constants, self._pdl[launch.last]

    def _run(self, launches: list[Launch]) -> None:
        if self.index != torch.cuda.current_device():
            with torch.cuda.device(self.index):
                return self._run(launches)
        binaries: list[Any] = [self.binaries.get(launch.variant()) for launch in launches]
        if None in binaries:
            self.prepare(launches)
            return self._run(launches)
        stream = self._current_stream(self.index)
        for binary, launch in zip(binaries, launches, strict=True):
            binary.run(*launch.grid, stream, *preamble(binary), *self._arguments(launch))


launcher = cache(Launcher)


@contextmanager
def _changing(change: _Change) -> Iterator[None]:
    token = _changes.set((change, *_changes.get()))
    try:
        yield
    finally:
        _changes.reset(token)


def chained() -> AbstractContextManager[None]:
    """For a run of ops with no other library's kernel among them: each releases its successor early."""
    return _changing(lambda launches: [launch._replace(last=False) for launch in launches])


def collecting(found: dict[object, Launch]) -> AbstractContextManager[None]:
    """Ops run nothing, and `found` gains a launch of each variant, so that `prepare` can compile them side by side.

    Those are on meta tensors, or they would hold every layer's scratch memory at once.
    """

    def collect(launches: list[Launch]) -> list[Launch]:
        for launch in launches:
            if (variant := launch.variant()) not in found:
                arguments = (each.to("meta") if isinstance(each, torch.Tensor) else each for each in launch.arguments)
                found[variant] = launch._replace(arguments=tuple(arguments))
        return []

    return _changing(collect)


def contiguous(x: torch.Tensor) -> torch.Tensor:
    """x, or a copy of it if it is not contiguous from a multiple of 16 bytes."""
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.new_empty(x.shape).copy_(x)


def aligned(x: torch.Tensor) -> torch.Tensor:
    """x, or a copy of it if its rows are not runs that start at multiples of 16 bytes. Strides / 8 then fit 32 bits."""
    *strides, last = x.stride()
    if last != 1 or x.data_ptr() % 16 or any(stride % 8 or stride >> 34 for stride in strides):
        return x.new_empty(x.shape).copy_(x)
    return x


def run(schedule: Callable[..., list[Launch]], first: torch.Tensor, *arguments: Any) -> None:
    """Run the launches `schedule(gpu, first, *arguments)` on the GPU that holds `first`."""
    device = launcher(first.get_device())
    device.run(schedule(device.gpu, first, *arguments))
