"""What the kernels share: reading and writing the model's tensors, RMSNorm and exp."""

import numpy as np

from nibblemoe.kernels.block import LENGTH
from nibblemoe.kernels.cpu.decode.jobs import BFLOAT16, Norm, Place, Values
from nibblemoe.kernels.cpu.jit import as_floats, contracting, inner, reordering
from nibblemoe.kernels.cpu.jobs import Floats
from nibblemoe.kernels.cpu.operands import bfloat16_bits

_F = np.float32
_ONE, _WHOLE = _F(1), _F(1.5 * 2**23)  # adding this rounds to a whole number, and leaves it in the low bits
_LOG2_E, _LOG_2_HIGH, _LOG_2_LOW = _F(1 / np.log(2)), _F(355 / 512), _F(np.log(2) - 355 / 512)


@inner
def read(values: Values, index: int) -> np.float32:
    if values.kind == BFLOAT16:
        return np.int32(values.address[index] << 16).view(np.float32)
    return as_floats(values.address)[index]


@inner
def write(values: Values, index: int, value: np.float32) -> None:
    if values.kind == BFLOAT16:
        values.address[index] = bfloat16_bits(value) >> 16
    else:
        as_floats(values.address)[index] = value


@inner
def round_to(kind: int, row: Floats, size: int) -> None:
    for i in range(size if kind == BFLOAT16 else 0):
        row[i] = np.int32(bfloat16_bits(row[i])).view(np.float32)


@inner
def first_slot(place: Place) -> int:
    return place.progress[LENGTH] - 1 if place.past < 0 else place.past


@reordering
def squares(row: Floats, size: int) -> np.float32:
    total = _F(0)
    for i in range(size):
        total += row[i] * row[i]
    return total


@inner
def normalize(row: Floats, size: int, mean_square: float, norm: Norm, first_gain: int, out: Floats) -> None:
    factor, offset = _F(1 / np.sqrt(mean_square + norm.eps)), _F(norm.offset)
    for i in range(size):
        out[i] = row[i] * factor * (offset + read(norm.gain, first_gain + i))


@contracting
def exp(given: np.float32) -> np.float32:
    """In a form that LLVM vectorises. It is 0 below -87, and stays at e^87 above 87."""
    x = _F(87) if given > 87 else _F(-87) if given < -87 else given
    shifted = x * _LOG2_E + _WHOLE
    whole = shifted - _WHOLE
    r = x - whole * _LOG_2_HIGH - whole * _LOG_2_LOW
    series = _F(1 / 24) + r * (_F(1 / 120) + r * (_F(1 / 720) + r * _F(1 / 5040)))
    series = _ONE + r * (_ONE + r * (_F(1 / 2) + r * (_F(1 / 6) + r * series)))
    return _F(0) if given < -87 else series * np.int32(_F(shifted).view(np.int32) + 127 << 23).view(np.float32)


@inner
def sigmoid(x: np.float32) -> np.float32:
    return _ONE / (_ONE + exp(-x))
