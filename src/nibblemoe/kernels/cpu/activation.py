"""The activations, in float64 loops that LLVM vectorises. A loop's vector body and its scalar tail round alike."""

import math

import numpy as np

from nibblemoe.kernels.cpu.jit import inner
from nibblemoe.kernels.cpu.jobs import CAPPED, RELU2, SIGMOID, SITU, Floats, Gemm

_LOG_2 = math.log(2)
_WHOLE = 1.5 * 2**52  # adding this rounds to a whole number, and leaves it in the low bits


@inner
def activate(gemm: Gemm, first: Floats, up: Floats, size: int) -> None:
    """Replace `first` by its activation, times `up` where there is a gate. NaN passes through the clamps."""
    if gemm.activation == SITU:
        for i in range(size):
            gate = np.float64(first[i])
            first[i] = _soft_cap(gate, gemm.slope) / (1 + _exp(-gate)) * _soft_cap(np.float64(up[i]), gemm.limit)
        return
    limit = np.float32(gemm.limit)
    before, after = (np.float32(np.inf), limit) if gemm.clamps_after else (limit, np.float32(np.inf))
    if gemm.activation == SIGMOID:
        for i in range(size):
            gate = np.float64(before if first[i] > before else first[i])
            value = np.float32(gate / (1 + _exp(-gate * (gemm.slope + gemm.cubic * min(gate * gate, 1e6)))))
            first[i] = after if value > after else value
    elif gemm.activation == RELU2:
        for i in range(size):
            clamped = limit if first[i] > limit else first[i]
            first[i] = np.float32(0) if clamped < 0 else clamped * clamped
    elif gemm.activation == CAPPED:
        for i in range(size):
            gate = _soft_cap(np.float64(limit if first[i] > limit else first[i]), gemm.slope)
            first[i] = 0.0 if gate < 0 else gate * gate
    else:
        for i in range(size):
            gate = np.float64(limit if first[i] > limit else first[i])
            first[i] = 0.5 * gate * math.erfc(np.float32(-gate * math.sqrt(0.5)))
    if gemm.matrices == 2:
        for i in range(size):
            first[i] *= (limit if up[i] > limit else -limit if up[i] < -limit else up[i]) + np.float32(gemm.up_offset)


@inner
def _soft_cap(x: float, cap: float) -> float:
    """cap tanh(x / cap), which is x near 0, and everywhere if the cap is inf."""
    falling = _exp(-2 * x / cap)
    return cap * (1 - falling) / (1 + falling) if abs(x) > 1e-4 * cap else x


@inner
def _exp(x: float) -> float:
    """To 8 digits, where float32 could tell it from 0 and inf. The C library's takes one value at a time."""
    x = min(max(x, -700.0), 700.0)
    shifted = x * (1 / _LOG_2) + _WHOLE
    r = x - (shifted - _WHOLE) * _LOG_2
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))))))
    return series * np.int64(np.float64(shifted).view(np.int64) + 1023 << 52).view(np.float64)
