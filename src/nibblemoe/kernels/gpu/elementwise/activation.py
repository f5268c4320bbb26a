"""The activations on float32 values, for Triton and Gluon kernels alike. A is a `Curve`."""

import triton
import triton.language as tl


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, A: tl.constexpr) -> tl.tensor:
    """The clamps are written so that NaN passes through."""
    if A.limit is not None and A.kind == "situ":
        up = _soft_cap(up, A.limit)
    elif A.limit is not None:
        if not A.clamps_after:
            gate = tl.where(gate > A.limit, A.limit, gate)
        up = tl.where(up > A.limit, A.limit, tl.where(up < -A.limit, -A.limit, up))
    gate = activate(gate, A)
    if A.clamps_after:
        gate = tl.where(gate > A.limit, A.limit, gate)
    return gate * (up + A.up_offset if A.up_offset != 0 else up)


@triton.jit
def activate(x: tl.tensor, A: tl.constexpr) -> tl.tensor:
    if A.kind == "sigmoid":
        return x * sigmoid(x + A.cubic * x * x * x if A.cubic != 0 else x, A.slope)
    elif A.kind == "erf":
        return 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif A.kind == "situ":
        return _soft_cap(x, A.slope) * sigmoid(x, 1.0)
    else:
        if A.kind == "capped":
            x = _soft_cap(x, A.slope)
        else:
            tl.static_assert(A.kind == "relu2")
        return tl.where(x < 0, 0.0, x * x)


@triton.jit
def _soft_cap(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """CAP tanh(x / CAP). `tanh.approx` has 11 bits, and 2 sigmoid(2 z) - 1 cancels near 0, so a series serves there."""
    square = x * (1.0 / CAP) * (x * (1.0 / CAP))
    series = x * (1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0)))
    return tl.where(square < 0.02, series, sigmoid(x, 2.0 / CAP) * (2.0 * CAP) - CAP)


@triton.jit
def sigmoid(x: tl.tensor, SLOPE: tl.constexpr) -> tl.tensor:
    """sigmoid(SLOPE x), to a few units in float32's last place."""
    asm: tl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
    return tl.inline_asm_elementwise(asm, "=f,f", [x * (-1.4426950408889634 * SLOPE)], tl.float32, True, 1)
