"""What is done to a GEMM's operands first: pairing bfloat16 tokens, and the rounding of w4a8 and w4a4."""

import numpy as np

from nibblemoe.formats import NVFP4
from nibblemoe.formats.rounding import CODE_MAX, E4M3_MAX, E4M3_MIN, E8M0_MAX_BYTE
from nibblemoe.kernels.cpu import jobs
from nibblemoe.kernels.cpu.jit import as_shorts, as_words, at, inner, take_task
from nibblemoe.kernels.layouts.strips import STRIP_ROWS, WORD_CODES

_NVFP4_BLOCK = NVFP4.block
_INF, _NAN = 0xFF << 23, 0x1FF << 22
_SMALLEST_BITS = int(np.float32(jobs.SMALLEST_BFLOAT16_OPERAND).view(np.int32)) >> 16


def pair_up(thread: int, end: int, address: list[jobs.Pairing]) -> None:
    """Put column i + 4 of each word after column i."""
    job = address[0]
    words = job.size // WORD_CODES
    while True:
        task = take_task(address)
        if task >= job.tasks:
            return
        first, stop = task * words // job.tasks * WORD_CODES, (task + 1) * words // job.tasks * WORD_CODES
        values, pairs, tiny = at(job.values, first), at(job.pairs, first), 0
        for i in range(stop - first):
            as_words(values)[i] = bfloat16_bits(values[i])
        for start in range(0, stop - first, WORD_CODES):
            for i in range(WORD_CODES):
                pairs[start + i] = as_shorts(values)[2 * (start + i // 2 + i % 2 * (WORD_CODES // 2)) + 1]
        for i in range(stop - first):
            tiny |= int(np.uint16((pairs[i] & 0x7FFF) - 1) < np.uint16(_SMALLEST_BITS - 1))  # 0 wraps around
        job.usable[task] = 1 - tiny


def survey(thread: int, end: int, address: list[jobs.Survey]) -> None:
    """The FP8 unit of each run's matrices, from the largest scale of a block that is not all zeros."""
    job = address[0]
    size_bits = 0x7F if job.block == _NVFP4_BLOCK else 0xFF
    while True:
        task = take_task(address)
        if task >= job.run_count[0] * job.matrices:
            return
        matrix, largest = job.runs[3 * (task // job.matrices)] * job.matrices + task % job.matrices, 0
        for place in range(matrix * job.matrix_blocks, (matrix + 1) * job.matrix_blocks):
            block = at(job.weights, place * job.block_bytes)
            for row in range(STRIP_ROWS):
                size = block[job.block_bytes - STRIP_ROWS + row] & size_bits
                if size > largest:
                    for word in range(job.block // WORD_CODES):
                        if as_words(block)[word * STRIP_ROWS + row] & 0x77777777:
                            largest = size
        job.units[task] = job.byte_units[largest]


def round_rows(thread: int, end: int, address: list[jobs.Rounding]) -> None:
    job = address[0]
    while True:
        run = take_task(address)
        if run >= job.run_count[0]:
            return
        expert, start = job.runs[3 * run], job.runs[3 * run + 1]
        for slot in range(start, start + job.runs[3 * run + 2]):
            pair = job.slot_to_pair[slot]
            source, row = at(job.inputs, job.slot_to_input[slot] * job.columns), at(job.outputs, pair * job.columns)
            weight = job.pair_weights[pair] if job.weigh_inputs else np.float32(1)
            for i in range(job.columns):
                row[i] = source[i] * weight
            if job.to == jobs.FP8_FROM_BFLOAT16:
                for i in range(job.columns):
                    row[i] = _value(bfloat16_bits(row[i]))
            if job.to == jobs.FP4:
                scales = at(job.input_scales, expert * job.matrices)
                _to_fp4(row, job.columns, job.block, max(scales[0], scales[job.matrices - 1]))
            else:
                _to_fp8(row, job.columns)


@inner
def bfloat16_bits(value: np.float32) -> np.int32:
    """Of the nearest bfloat16, in the high half of a float32's."""
    bits = np.float32(value).view(np.int32)
    rounded = np.int32(bits + 0x7FFF + (bits >> 16 & 1) & ~0xFFFF)
    return rounded if value == value else np.int32(_NAN)


@inner
def _to_fp8(row: jobs.Floats, size: int) -> None:
    """Under the power of two that puts the largest magnitude in [128, 256)."""
    scale = _value(max(_largest_bits(row, size) >> 23, 16) - 7 << 23)
    for i in range(size):
        row[i] = _nearest(row[i] / scale, 3, -6) * scale


@inner
def _to_fp4(row: jobs.Floats, size: int, block: int, scale: np.float32) -> None:
    """As `formats.rounding` does it. A scale of 0 gives the row its own. A block that holds NaN or inf becomes NaN."""
    if scale == 0:
        scale = _one_if_zero(_value(_largest_bits(row, size)) / np.float32(CODE_MAX * E4M3_MAX))
    for start in range(0, size, block):
        values = at(row, start)
        largest = _largest_bits(values, block)
        if block == _NVFP4_BLOCK:
            wanted = _one_if_zero(_value(largest) / (np.float32(CODE_MAX) * scale))
            step = _nearest(_clamp(wanted, np.float32(E4M3_MIN), np.float32(E4M3_MAX)), 3, -6) * scale
        else:
            step = _value(max(min((largest + (1 << 21) >> 23) - 2, E8M0_MAX_BYTE) << 23, 1 << 22))
        divisor, step = _one_if_zero(step), step if largest < _INF else np.float32(np.nan)
        for i in range(block):
            values[i] = _nearest(_clamp(values[i] / divisor, np.float32(-CODE_MAX), np.float32(CODE_MAX)), 1, 0) * step


@inner
def _nearest(value: np.float32, mantissa_bits: int, least_exponent: int) -> np.float32:
    """In a small floating-point format, with ties to even: adding a large number pushes the other bits out."""
    binade = max(np.int32(np.float32(value).view(np.int32) & _INF), np.int32(127 + least_exponent << 23))
    large = _value(binade + (23 - mantissa_bits << 23 | 1 << 22))
    return value + large - large


@inner
def _largest_bits(row: jobs.Floats, size: int) -> int:
    """Of the largest magnitude. NaN counts as larger than inf."""
    largest = np.int32(0)
    for i in range(size):
        largest = max(largest, np.int32(as_words(row)[i] & 0x7FFFFFFF))
    return int(largest)


@inner
def _value(bits: int) -> np.float32:
    return np.int32(bits).view(np.float32)


@inner
def _clamp(value: np.float32, low: np.float32, high: np.float32) -> np.float32:
    return low if value < low else high if value > high else value


@inner
def _one_if_zero(value: np.float32) -> np.float32:
    return np.float32(1) if value == 0 else value
