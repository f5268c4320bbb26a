"""How Numba is used: C functions on raw addresses, compiled once and kept on disk."""

import ctypes
import hashlib
import pickle
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

_SOURCES = "formats", "kernels/layouts", "kernels/cpu"  # whose code or constants end up in compiled code
_OPTIONS = {"error_model": "numpy", "boundscheck": False, "_nrt": False}
_INNER = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True, **_OPTIONS}

# For functions that only compiled code calls. The second lets LLVM choose the order of sums, once, as it compiles.
inner = numba.njit(**_INNER)
reordering = numba.njit(fastmath={"reassoc", "contract"}, **_INNER)


class Compiled:
    """A C function. Python calls only those that take a job and return a number; the others go by their address."""

    def __init__(self, function: Any):
        self.function = function
        self.address: int = function.address
        self.call = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(self.address)


def processor_features() -> frozenset[str]:
    """Those that Numba compiles for: the host's, unless NUMBA_CPU_FEATURES says otherwise."""
    return frozenset(feature[1:] for feature in _target()[2].split(",") if feature.startswith("+"))


def compile_function(function: Callable[..., Any], variant: str = "") -> Compiled:
    """`function` as a C function of the types that it is annotated with. `variant` names what it is closed over.

    Numba notices changes to the function's own file alone. And processes that add different entries to one function's
    cache at the same time can leave one entry with the other's code. A name that says everything avoids both.
    """
    assert isinstance(function, FunctionType)
    *arguments, result = map(numba_type, function.__annotations__.values())
    function.__qualname__ = f"{function.__name__}_{variant}_{_build_name()}"
    try:
        return Compiled(numba.cfunc(result(*arguments), cache=True, **_OPTIONS)(function))
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):  # no folder can be written, or a file is damaged
        return Compiled(numba.cfunc(result(*arguments), **_OPTIONS)(function))


def numba_type(annotation: Any) -> Any:
    """Of an annotation in the manner of `jobs`."""
    if annotation in (None, int, float):
        return {None: types.void, int: types.int64, float: types.float64}[annotation]
    (target,) = getattr(annotation, "__metadata__", annotation.__args__)
    if not issubclass(target, tuple):
        return types.CPointer(numba.from_dtype(np.dtype(target)))
    return types.CPointer(types.NamedTuple([numba_type(field) for field in target.__annotations__.values()], target))


@cache
def _target() -> tuple[str, str, str]:
    return cpu_target.target_context.codegen().magic_tuple()


@cache
def _build_name() -> str:
    digest = hashlib.sha256(repr((_target(), numba.__version__, sys.version_info[:2])).encode())
    for folder in _SOURCES:
        for path in sorted((Path(__file__).parents[2] / folder).glob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


@intrinsic
def at(typing: Any, address: Any, offset: Any) -> Any:
    """The address `offset` elements further on."""
    return address(address, types.int64), lambda context, builder, _, given: builder.gep(given[0], [given[1]])


@intrinsic
def present(typing: Any, address: Any) -> Any:
    return types.boolean(address), lambda context, builder, _, given: cgutils.is_not_null(builder, given[0])


@intrinsic
def take_task(typing: Any, job: Any) -> Any:
    """The job's first field, which is then one more. No two threads get the same number."""

    def emit(context: Any, builder: ir.IRBuilder, _: Any, given: Any) -> ir.Value:
        long = ir.IntType(64)
        return builder.atomic_rmw("add", builder.bitcast(given[0], long.as_pointer()), long(1), "monotonic")

    return types.int64(job), emit


@intrinsic
def call(typing: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at `address`, which takes exactly the types in the tuple `arguments`."""

    def emit(context: Any, builder: ir.IRBuilder, _: Any, given: Any) -> None:
        values = [builder.extract_value(given[1], place) for place in range(len(arguments))]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(given[0], kind.as_pointer()), values)

    return types.void(types.int64, arguments), emit


@intrinsic
def as_words(typing: Any, address: Any) -> Any:
    """The same memory as int32."""
    words = types.CPointer(types.int32)
    return words(address), lambda context, builder, _, given: builder.bitcast(given[0], context.get_value_type(words))
