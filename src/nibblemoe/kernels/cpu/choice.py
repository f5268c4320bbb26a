"""Which code serves a call: the kernel for the best instruction set, the one that is forced, or plain PyTorch."""

from __future__ import annotations

import os
import threading
import warnings
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from nibblemoe.kernels.cpu.instructions import INSTRUCTION_SETS, SPLIT, fastest
from nibblemoe.kernels.cpu.threads import parallel_for

if TYPE_CHECKING:
    from nibblemoe.kernels.cpu.compiled import Kernel

SWITCH = "NIBBLEMOE_CPU_KERNEL"
PLAIN = "pytorch"
NAMES = (*INSTRUCTION_SETS, PLAIN)
_MOST_SPLIT = 4  # tokens a matrix, past which a dequantised tile is faster

_compiling = threading.Lock()
if hasattr(os, "register_at_fork"):  # a child must not inherit a compiler that is half way through
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )
_announced = False


def kernel_for(format: str, precision: str) -> Kernel | None:
    """None stands for the PyTorch path."""
    return _build(os.environ.get(SWITCH, ""), "Kernel", format, precision)


def step_kernel(format: str, precision: str, tokens: float | None) -> Any:
    """For a fused decoder, whose matrices each meet about that many tokens. None asks for one for all batches."""
    kernel = kernel_for(format, precision)
    few = tokens is not None and tokens <= _MOST_SPLIT and precision == "w4a16"
    return kernel_for(format, SPLIT) if few and kernel and kernel.variant.instructions.looks_up_bytes else kernel


def instruction_set() -> Any:
    """The one in use, or None as above."""
    return _build(os.environ.get(SWITCH, ""), "chosen")


def block_kernel(name: str) -> Any:
    """One of a decoder block's compiled functions, or None as above."""
    return _build(os.environ.get(SWITCH, ""), "block_kernel", name)


@cache
def _build(forced: str, builder: str, *arguments: str) -> Any:
    """What `builder`, a name in `compiled`, gives for the instruction set in use."""
    if forced == PLAIN:
        return None
    if forced and forced not in NAMES:
        raise ValueError(f"{SWITCH} must be one of {', '.join(NAMES)}, got {forced!r}")
    with _compiling:
        try:
            parallel_for()
            features = _compiled().processor_features()
            instructions = INSTRUCTION_SETS[forced] if forced else fastest(features)
            if lacking := instructions.features - features:
                raise RuntimeError(f"this processor lacks {' and '.join(sorted(lacking))}")
            return getattr(_compiled(), builder)(instructions, *arguments)
        except Exception as error:  # whatever the cause, the answer is the same
            if forced:
                raise RuntimeError(f"{SWITCH} is {forced}, which cannot be had: {error}") from error
            _announce(error)
            return None


def _compiled() -> ModuleType:
    """Only this module leads to Numba, which `import nibblemoe` does without."""
    return import_module("nibblemoe.kernels.cpu.compiled")


def _announce(error: Exception) -> None:
    global _announced
    if not _announced:
        _announced = True
        warnings.warn(
            f"nibblemoe's CPU kernel cannot be had ({type(error).__name__}: {error}), so plain PyTorch serves, many "
            f"times slower. Set {SWITCH}={PLAIN} to choose that without this warning.",
            RuntimeWarning,
            stacklevel=1,
        )
