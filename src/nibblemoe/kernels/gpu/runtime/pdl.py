"""Programmatic dependent launch (PDL): on sm_90 and later a kernel starts while the one before it drains.

Every kernel takes a `Pdl` as its last constant, and calls `wait` before it writes anything or reads its predecessor's
output. It lets its successor start only after that. So, before its own `wait`, a kernel may read whatever is older
than its predecessor.
"""

from dataclasses import dataclass

import triton
import triton.language as tl


@dataclass(frozen=True)
class Pdl:
    enabled: bool
    last: bool  # the next kernel may not be ours, so it is not released early


@triton.jit
def wait(PDL: tl.constexpr) -> None:
    if PDL.enabled:
        tl.inline_asm_elementwise("griddepcontrol.wait; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)
        release(PDL)


@triton.jit
def release(PDL: tl.constexpr) -> None:
    """A kernel that calls this before `wait` must know what its successor reads early."""
    if PDL.enabled and not PDL.last:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)
