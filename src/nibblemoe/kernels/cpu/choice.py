"""Which code serves a call: the kernel for the best instruction set, the one that is forced, or plain PyTorch."""

import os
import threading
import warnings
from functools import cache
from typing import TYPE_CHECKING

from nibblemoe.formats.spec import FORMATS
from nibblemoe.kernels.cpu.instructions import INSTRUCTION_SETS, InstructionSet, Variant, fastest
from nibblemoe.kernels.cpu.threads import parallel_for

if TYPE_CHECKING:
    from nibblemoe.kernels.cpu.compiled import Kernel

SWITCH = "NIBBLEMOE_CPU_KERNEL"
PLAIN = "pytorch"
NAMES = (*INSTRUCTION_SETS, PLAIN)

_compiling = threading.Lock()
if hasattr(os, "register_at_fork"):  # a child must not inherit a compiler that is half way through
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )
_announced = False


def kernel_for(format: str, precision: str) -> "Kernel | None":
    """None stands for the PyTorch path."""
    return _kernel(os.environ.get(SWITCH, ""), format, precision)


@cache
def _kernel(forced: str, format: str, precision: str) -> "Kernel | None":
    if forced == PLAIN:
        return None
    if forced and forced not in NAMES:
        raise ValueError(f"{SWITCH} must be one of {', '.join(NAMES)}, got {forced!r}")
    with _compiling:
        try:
            parallel_for()
            from nibblemoe.kernels.cpu.compiled import Kernel

            return Kernel(Variant(_instructions(forced), FORMATS[format], precision == "w4a8"), precision)
        except Exception as error:  # whatever the cause, the answer is the same
            if forced:
                raise RuntimeError(f"{SWITCH} is {forced}, which cannot be had: {error}") from error
            _announce(error)
            return None


def _instructions(forced: str) -> InstructionSet:
    from nibblemoe.kernels.cpu.native import processor_features

    if not forced:
        return fastest(processor_features())
    if lacking := INSTRUCTION_SETS[forced].features - processor_features():
        raise RuntimeError(f"this processor lacks {' and '.join(sorted(lacking))}")
    return INSTRUCTION_SETS[forced]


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


def can_run(name: str) -> bool:
    """Whether this processor has what the switch's value `name` needs."""
    from nibblemoe.kernels.cpu.native import processor_features

    return name == PLAIN or INSTRUCTION_SETS[name].features <= processor_features()
