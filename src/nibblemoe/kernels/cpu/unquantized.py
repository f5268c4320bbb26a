"""One token times bfloat16 weights: the rest of a model's step, once its experts are fast. Compiled by Numba."""

import numpy as np

from nibblemoe.kernels.cpu.jit import at, inner, present, reordering, take_task
from nibblemoe.kernels.cpu.jobs import Bf16Gemv, Shorts
from nibblemoe.kernels.cpu.operands import bfloat16_bits


def bf16_gemv(thread: int, end: int, address: list[Bf16Gemv]) -> None:
    job = address[0]
    while True:
        task = take_task(address)
        if task >= job.parts:
            return
        for row in range(task * job.rows // job.parts, (task + 1) * job.rows // job.parts):
            total = _dot(at(job.weights, row * job.columns), job.x, job.columns)
            job.out[row] = bfloat16_bits(total + _value(job.bias[row]) if present(job.bias) else total) >> 16


@reordering
def _dot(a: Shorts, b: Shorts, size: int) -> np.float32:
    total = np.float32(0)
    for i in range(size):
        total += _value(a[i]) * _value(b[i])
    return total


@inner
def _value(bits: int) -> np.float32:
    return np.int32(bits << 16).view(np.float32)
