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
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from nibblemoe.kernels.cpu.instructions import AMX

_SOURCES = (
    "formats",
    "kernels/block.py",
    "kernels/layouts",
    "kernels/cpu",
)  # whose code or constants end up in compiled code
_OPTIONS = {"error_model": "numpy", "boundscheck": False, "_nrt": False}
_INNER = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True, **_OPTIONS}
_DOT_PRODUCT = """
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
define i32 @dot(<16 x i8> %a, <16 x i8> %b) {
  %x = sext <16 x i8> %a to <16 x i32>
  %y = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %x, %y
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}
"""

# For functions that only compiled code calls. The second lets LLVM fuse multiply-adds, and the third also choose the
# order of sums, once, as it compiles.
inner = numba.njit(**_INNER)
contracting = numba.njit(fastmath={"contract"}, **_INNER)
reordering = numba.njit(fastmath={"reassoc", "contract"}, **_INNER)


class Compiled:
    """A C function, which goes by its address."""

    def __init__(self, function: Any):
        self.function = function
        self.address: int = function.address


def processor_features() -> frozenset[str]:
    """Those that Numba compiles for: the host's, unless NUMBA_CPU_FEATURES says otherwise."""
    features = features_of(*_target())
    return features - AMX if features >= AMX and not _may_use_amx() else features


@cache
def _may_use_amx() -> bool:
    """Linux wants to be asked first, by arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)."""
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*map(ctypes.c_long, (158, 0x1023, 18))) == 0


@cache
def features_of(triple: str, processor: str, listed: str) -> frozenset[str]:
    """On ARM, LLVM lists only some. Whether it knows of the dot product shows in how it compiles one."""
    features = {feature[1:] for feature in listed.split(",") if feature.startswith("+")}
    if triple.startswith(("aarch64", "arm64")):
        machine = binding.Target.from_triple(triple).create_target_machine(processor, listed)
        has_dot = "sdot" in machine.emit_assembly(binding.parse_assembly(_DOT_PRODUCT))
        features |= {"neon", "dotprod"} if has_dot else {"neon"}
    return frozenset(features)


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
    if hasattr(annotation, "_fields"):
        return types.NamedTuple([numba_type(field) for field in annotation.__annotations__.values()], annotation)
    (target,) = getattr(annotation, "__metadata__", annotation.__args__)
    return types.CPointer(numba_type(target) if issubclass(target, tuple) else numba.from_dtype(np.dtype(target)))


@cache
def _target() -> tuple[str, str, str]:
    return cpu_target.target_context.codegen().magic_tuple()


@cache
def _build_name() -> str:
    digest = hashlib.sha256(repr((_target(), numba.__version__, sys.version_info[:2])).encode())
    for source in (Path(__file__).parents[2] / name for name in _SOURCES):
        for path in sorted(source.rglob("*.py")) or [source]:
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def declared(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call one of LLVM's intrinsics."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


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
        return builder.atomic_rmw("add", builder.bitcast(given[0], long.as_pointer()), long(1), "acq_rel")

    return types.int64(job), emit


@intrinsic
def count_up(typing: Any, address: Any, step: Any) -> Any:
    """The number at `address`, which is then `step` more. Whoever sees that also sees what this thread wrote before."""
    kind = types.int64(address, types.int64)
    return kind, lambda context, builder, _, given: builder.atomic_rmw("add", given[0], given[1], "acq_rel")


@intrinsic
def latest(typing: Any, address: Any) -> Any:
    """A number that other threads count up."""
    return types.int64(address), lambda context, builder, _, given: builder.load_atomic(given[0], "acquire", 8)


@intrinsic
def pause(typing: Any) -> Any:
    """Tell an x86 core that this thread is only waiting."""

    def emit(context: Any, builder: ir.IRBuilder, *_: Any) -> None:
        if _target()[0].startswith("x86"):
            declared(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), emit


@intrinsic
def call(typing: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at `address`, which takes exactly the types in the tuple `arguments`."""

    def emit(context: Any, builder: ir.IRBuilder, _: Any, given: Any) -> None:
        values = [builder.extract_value(given[1], place) for place in range(len(arguments))]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(given[0], kind.as_pointer()), values)

    return types.void(types.int64, arguments), emit


def _cast(target: Any) -> Any:
    """The same memory as another type. The address may also be a number."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, given: Any) -> ir.Value:
        convert = builder.inttoptr if isinstance(given[0].type, ir.IntType) else builder.bitcast
        return convert(given[0], context.get_value_type(signature.return_type))

    return intrinsic(lambda typing, address: (types.CPointer(target)(address), emit))


as_bytes, as_shorts, as_words, as_floats = map(_cast, (types.uint8, types.uint16, types.int32, types.float32))
