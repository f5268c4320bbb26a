"""What Python hands to compiled code: records of 8-byte fields, which both sides read off the same classes.

A slot is a pair's place once the pairs are sorted by expert. A run is up to `LONGEST_RUN` slots of one expert.
A panel is the rows of a matrix whose accumulators one pass over its columns gives.
"""

import ctypes
import struct
from functools import cache
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch

LONGEST_RUN = 96
TILE_FLOATS = 8192  # 32 KB
THREAD_FLOATS = TILE_FLOATS + 2 * LONGEST_RUN * 64  # a thread's scratch: a tile, and two of the largest panel's sums
RECORD_COLUMNS = 16  # of a token, that share a scale as integers
# The bfloat16 instruction flushes subnormal values. With no operand but 0 under this, no sum is subnormal.
SMALLEST_BFLOAT16_OPERAND = 2.0**-55

NO_ACTIVATION, SIGMOID, RELU2, ERF, SITU, CAPPED = range(6)
FP8, FP8_FROM_BFLOAT16, FP4 = range(3)

# Addresses, and what they point to. Compiled code indexes them as C does. `list[Job]` is the address of a record.
Bytes = Annotated[Any, np.uint8]
Shorts = Annotated[Any, np.uint16]
Ints = Annotated[Any, np.int32]
Longs = Annotated[Any, np.int64]
Floats = Annotated[Any, np.float32]
Doubles = Annotated[Any, np.float64]


class Team(NamedTuple):
    """The start of a program, after which each job follows its `Entry`."""

    jobs: int
    sleep: int  # the address of a C function


class Entry(NamedTuple):
    visits: int
    function: int
    longs: int  # the size of the job
    beside: int  # it may start before the job before it is done


class Routing(NamedTuple):
    """The sorting of pairs into slots and runs."""

    next_task: int  # the threads count this field up, so it comes first in every job
    ids: Longs  # [pairs]
    pairs: int
    top_k: int
    experts: int
    cursors: Longs  # [experts], scratch
    slot_to_pair: Longs  # [pairs], a result like the next two
    slot_to_token: Longs  # [pairs]
    runs: Longs  # [runs, 3]: the expert, the first slot and the number of slots
    run_count: Longs


class Gemm(NamedTuple):
    """What a layer's GEMM does in every call."""

    matrices: int
    rows: int
    blocks: int
    block_bytes: int
    by_block: int  # the shortest runs may add in a faster order of their own
    weigh_inputs: int = False
    weigh_outputs: int = False
    combine: int = False  # the output has a row for each token, the sum of its pairs, and not one for each pair
    activation: int = NO_ACTIVATION  # the rest is a `Curve`, but that cubic has been multiplied by slope
    slope: float = 1.0
    cubic: float = 0.0
    limit: float = float("inf")
    up_offset: float = 0.0
    clamps_after: int = False


class GemmJob(NamedTuple):
    """Each run times its expert's matrices, and then the activation or the weighted sum. An absent address is 0."""

    next_task: int
    tasks: int  # about as many are wanted
    gemm: Annotated[Any, Gemm]
    panel: int  # the address of a compiled `panel.gemm`
    panel_rows: int
    scratch: Floats  # [threads, THREAD_FLOATS]

    weights: Bytes
    factors: Floats
    bias: Floats
    fp8_units: Doubles  # [runs, matrices], from a survey

    runs: Longs
    run_count: Longs
    slot_to_pair: Longs
    slot_to_token: Longs
    pair_weights: Floats
    tokens: int

    inputs: Floats
    slot_to_input: Longs  # each slot's row of `inputs`
    outputs: Floats
    factor_last: int  # the factor's mantissa multiplies the accumulators, which leaves weights that bfloat16 holds
    bfloat16_inputs: Floats  # `inputs` again, from a pairing
    usable: Longs  # [pairings]: whether each of its tasks succeeded
    pairings: int


class Rounding(NamedTuple):
    """A GEMM's input, rounded as w4a8 or w4a4 does it."""

    next_task: int
    runs: Longs
    run_count: Longs
    slot_to_pair: Longs
    slot_to_input: Longs
    inputs: Floats
    outputs: Floats  # a row for each pair; it may be `inputs`
    columns: int
    to: int  # FP8, FP8_FROM_BFLOAT16 or FP4
    block: int  # for FP4, like the rest
    pair_weights: Floats
    weigh_inputs: int
    input_scales: Floats  # [experts, matrices]
    matrices: int


class Recording(NamedTuple):
    """A GEMM's input, as `records` of integers."""

    next_task: int
    tasks: int
    inputs: Floats
    rows: int
    columns: int
    outputs: Floats
    stride: int


class Survey(NamedTuple):
    """The search for the power of two under which w4a8 rounds each matrix."""

    next_task: int
    runs: Longs
    run_count: Longs
    weights: Bytes
    matrices: int
    matrix_blocks: int  # strips times blocks
    block: int
    block_bytes: int
    byte_units: Doubles  # [256]: the unit of a matrix in which this is the largest scale
    units: Doubles  # [runs, matrices], the result


class Pairing(NamedTuple):
    """Tokens rounded to bfloat16, and again in the order in which its instructions take them."""

    next_task: int
    tasks: int
    values: Floats
    size: int
    pairs: Shorts
    usable: Longs  # [tasks]: 0 if a value is too small for the instructions


def record_words(parts: int) -> int:
    return parts * RECORD_COLUMNS // 4 + 2


def record_stride(words: int) -> int:
    """From one row of records to the next: an odd number of cache lines, so that the rows fall in different sets."""
    return ((words + 15) // 16 | 1) * 16


def pack(job: NamedTuple) -> ctypes.Array:
    """An address may be given as a tensor, a packed record, or None."""
    record, buffer = _record(type(job))
    return buffer.from_buffer_copy(record.pack(*_numbers(job)))


def _numbers(job: tuple[Any, ...]) -> list[Any]:
    numbers: list[Any] = []
    for field in job:
        if isinstance(field, tuple):
            numbers += _numbers(field)
        elif isinstance(field, ctypes.Array):
            numbers.append(ctypes.addressof(field))
        else:
            numbers.append(field.data_ptr() if isinstance(field, torch.Tensor) else 0 if field is None else field)
    return numbers


@cache
def _record(kind: type) -> tuple[struct.Struct, Any]:
    return struct.Struct(letters := _letters(kind)), ctypes.c_int64 * len(letters)


def _letters(kind: Any) -> str:
    if hasattr(kind, "_fields"):
        return "".join(map(_letters, kind.__annotations__.values()))
    return "d" if kind is float else "q"
