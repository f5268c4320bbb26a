"""Programmatic dependent launch: on sm_90 and later a kernel starts while the one before it drains.

Every kernel calls `wait` before it writes anything or reads its predecessor's output, and lets its successor start
only after that. So, before its own `wait`, a kernel may read whatever is older than its predecessor.
"""

import triton
import triton.language as tl


@triton.jit
def wait(CHAINED: tl.constexpr, LAST: tl.constexpr = False) -> None:
    """The last kernel of a layer releases nobody early, since its successor is not ours."""
    if CHAINED:
        tl.inline_asm_elementwise("griddepcontrol.wait; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)
        if not LAST:
            tl.inline_asm_elementwise("griddepcontrol.launch_dependents; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)
