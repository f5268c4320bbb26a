"""The activations on float32 values, for Triton and Gluon kernels alike. A is an `Activation`."""

import triton
import triton.language as tl


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, A: tl.constexpr) -> tl.tensor:
    if A.limit is not None:  # written so that NaN passes through
        gate = tl.where(gate > A.limit, A.limit, gate)
        up = tl.where(up > A.limit, A.limit, tl.where(up < -A.limit, -A.limit, up))
    if A.name == "swiglu_oai":
        return gate * sigmoid(gate, A.alpha) * (up + 1.0)
    else:
        return activate(gate, A) * up


@triton.jit
def activate(x: tl.tensor, A: tl.constexpr) -> tl.tensor:
    if A.name == "silu":
        return x * sigmoid(x, 1.0)
    elif A.name == "gelu_tanh":
        return x * sigmoid(x + 0.044715 * x * x * x, 1.5957691216057308)  # (1 + tanh z) / 2 is sigmoid(2 z)
    elif A.name == "gelu":
        return 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    else:
        tl.static_assert(A.name == "relu2")
        return tl.where(x < 0, 0.0, x * x)


@triton.jit
def sigmoid(x: tl.tensor, SLOPE: tl.constexpr) -> tl.tensor:
    """sigmoid(SLOPE x), to a few units in float32's last place."""
    asm: tl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
    return tl.inline_asm_elementwise(asm, "=f,f", [x * (-1.4426950408889634 * SLOPE)], tl.float32, True, 1)
