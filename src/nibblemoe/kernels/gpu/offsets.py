"""Experts' offsets into rows, as a caller gave them: on the device, where nothing can be refused."""

import triton
import triton.language as tl


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def rising(offsets: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Each clamped to [0, rows] and raised to the one before it, as int32."""
    return tl.associative_scan(tl.minimum(tl.maximum(offsets, 0), rows).to(tl.int32), 0, _larger)
