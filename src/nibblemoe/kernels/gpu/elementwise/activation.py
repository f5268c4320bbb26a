"""The activations on float32 values, for Triton and Gluon kernels alike. A is a `Curve`."""

import triton
import triton.language as tl


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, A: tl.constexpr) -> tl.tensor:
    if A.limit is not None:  # written so that NaN passes through
        gate = tl.where(gate > A.limit, A.limit, gate)
        up = tl.where(up > A.limit, A.limit, tl.where(up < -A.limit, -A.limit, up))
    return activate(gate, A) * (up + A.up_offset if A.up_offset != 0 else up)


@triton.jit
def activate(x: tl.tensor, A: tl.constexpr) -> tl.tensor:
    if A.kind == "sigmoid":
        return x * sigmoid(x + A.cubic * x * x * x if A.cubic != 0 else x, A.slope)
    elif A.kind == "erf":
        return 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    else:
        tl.static_assert(A.kind == "relu2")
        return tl.where(x < 0, 0.0, x * x)


@triton.jit
def sigmoid(x: tl.tensor, SLOPE: tl.constexpr) -> tl.tensor:
    """sigmoid(SLOPE x), to a few units in float32's last place."""
    asm: tl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
    return tl.inline_asm_elementwise(asm, "=f,f", [x * (-1.4426950408889634 * SLOPE)], tl.float32, True, 1)
