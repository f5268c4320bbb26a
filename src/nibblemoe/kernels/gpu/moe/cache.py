"""The device's side of a cache of experts: one launch looks a call's experts up, and one copies those that are absent.

    slot_of[layer E + expert]   -1 unless that expert is on the card
    owners[slot]                the inverse
    stamps[slot]                the number of the last look-up that wanted it
    moves                       the absent experts, from E on the slots that they get, and at 2 E their number

The slots are searched in lanes, and a look-up evicts the oldest of the lanes' oldest. Two of one lane seldom both
qualify, and then the second goes at the next look-up. There are at least E slots and E lanes, so none that the call
needs is ever reached.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nibblemoe.kernels.gpu.runtime import pdl
from nibblemoe.kernels.gpu.runtime.launch import Launch
from nibblemoe.kernels.gpu.runtime.strides import power_of_two
from nibblemoe.kernels.tuning.device import Gpu

_ABSENT, _WANTED = tl.constexpr(-1), tl.constexpr(-2)
_SLOTS = tl.constexpr(1 << 24)  # a key is stamp * _SLOTS + slot
_PAIRS = tl.constexpr(128)  # that are looked up at once: one for each thread
_WORDS = tl.constexpr(2048)  # that a program copies at once


class Tables(NamedTuple):
    slot_of: torch.Tensor  # int32 [layers, E]
    owners: torch.Tensor  # int32 [slots]
    stamps: torch.Tensor  # int64 [slots]
    counts: torch.Tensor  # int64: look-ups; pairs; pairs whose expert was absent; experts copied
    moves: torch.Tensor  # int32 [2 E + 1]


@triton.jit
def _choose_victims(
    stamps: tl.tensor, victims: tl.tensor, slots: tl.tensor, count: tl.tensor, LANES: tl.constexpr
) -> None:
    never: tl.constexpr = 2**63 - 1
    oldest = tl.full([LANES], never, tl.int64)
    for first in tl.range(0, slots, LANES, loop_unroll_factor=2):
        slot = first + tl.arange(0, LANES)
        keys = tl.load(stamps + slot, slot < slots) * _SLOTS + slot
        oldest = tl.minimum(oldest, tl.where(slot < slots, keys, never))
    for index in range(count):
        key = tl.min(oldest, 0)
        tl.store(victims + index, key & _SLOTS - 1)
        oldest = tl.where(oldest == key, never, oldest)


@triton.jit
def look_up(
    ids: tl.tensor, slot_of: tl.tensor, owners: tl.tensor, stamps: tl.tensor, counts: tl.tensor, moves: tl.tensor,
    pairs: tl.tensor, layer: tl.tensor, experts: tl.tensor, slots: tl.tensor,
    BINS: tl.constexpr, LANES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program. Afterwards every expert that `ids` names has a slot."""
    own = slot_of + layer * experts
    pdl.wait(PDL)
    now = tl.load(counts) + 1
    seen = tl.zeros([_PAIRS], tl.int64)  # pairs, and from bit 32 on those whose expert is absent
    for first in range(0, pairs, _PAIRS):
        pair = first + tl.arange(0, _PAIRS)
        chosen = tl.load(ids + pair, pair < pairs, -1)
        live = (chosen >= 0) & (chosen < experts)
        slot = tl.load(own + chosen, live, 0)
        tl.store(stamps + slot, now, live & (slot >= 0))
        tl.store(own + chosen, _WANTED, slot < 0)
        seen += live.to(tl.int64) + ((slot < 0).to(tl.int64) << 32)
    total, count = tl.sum(seen, 0), 0
    tl.debug_barrier()
    if total >> 32 > 0:
        expert = tl.arange(0, BINS)
        wanted = tl.load(own + expert, expert < experts, 0) == _WANTED
        rank, count = tl.cumsum(wanted.to(tl.int32), 0) - 1, tl.sum(wanted.to(tl.int32), 0)
        tl.store(moves + rank, expert, wanted)
        _choose_victims(stamps, moves + experts, slots, count, LANES)
        tl.debug_barrier()
        victim = tl.load(moves + experts + rank, wanted, 0)
        evicted = tl.load(owners + victim, wanted, _ABSENT)
        tl.debug_barrier()
        tl.store(slot_of + evicted, _ABSENT, evicted >= 0)
        tl.store(own + expert, victim, wanted)
        tl.store(owners + victim, layer * experts + expert, wanted)
        tl.store(stamps + victim, now, wanted)
        tl.atomic_add(counts + 2, total >> 32, sem="relaxed")
        tl.atomic_add(counts + 3, count.to(tl.int64), sem="relaxed")
    tl.store(moves + 2 * experts, count)
    tl.store(counts, now)
    tl.atomic_add(counts + 1, total & 0xFFFFFFFF, sem="relaxed")


@triton.jit
def _copy_piece(
    source: tl.tensor, pool: tl.tensor, expert: tl.tensor, slot: tl.tensor, piece: tl.tensor, SIZE: tl.constexpr
) -> None:
    word = piece * _WORDS + tl.arange(0, _WORDS)
    values = tl.load(source.to(tl.pointer_type(tl.int32)) + expert * SIZE + word, word < SIZE)
    tl.store(pool.to(tl.pointer_type(tl.int32)) + slot * SIZE + word, values, word < SIZE)


@triton.jit
def copy_absent(
    host_up: tl.tensor, host_down: tl.tensor, up: tl.tensor, down: tl.tensor, moves: tl.tensor, experts: tl.tensor,
    UP: tl.constexpr, DOWN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """From pinned host memory to the slots. UP and DOWN are an expert's words."""
    FIRST: tl.constexpr = (UP + _WORDS - 1) // _WORDS
    PIECES: tl.constexpr = FIRST + (DOWN + _WORDS - 1) // _WORDS
    pdl.wait(PDL)
    for item in range(tl.program_id(0), tl.load(moves + 2 * experts) * PIECES, tl.num_programs(0)):
        index = tl.cast(item, tl.int32)  # the interpreter's is a Python int
        move, piece = moves + index // PIECES, index % PIECES
        expert, slot = tl.load(move).to(tl.int64), tl.load(move + experts).to(tl.int64)
        if piece < FIRST:
            _copy_piece(host_up, up, expert, slot, piece, UP)
        else:
            _copy_piece(host_down, down, expert, slot, piece - FIRST, DOWN)


def fetch(
    gpu: Gpu, ids: torch.Tensor, layer: int, tables: Tables, host: tuple[torch.Tensor, ...],
    pool: tuple[torch.Tensor, ...],
) -> list[Launch]:  # fmt: skip
    """`host` and `pool` are the weights of the up GEMM and of the down GEMM, by expert and by slot."""
    experts, slots = tables.slot_of.shape[1], len(tables.owners)
    bins, words = max(power_of_two(experts), _PAIRS.value), tuple(each[0].nbytes // 4 for each in pool)
    looking = ids, *tables, ids.numel(), layer, experts, slots
    return [
        Launch(look_up, (1, 1, 1), max(4, bins // 256), looking, (bins, max(bins, 1024))),
        Launch(copy_absent, (gpu.num_sms // 2, 1, 1), 4, (*host, *pool, tables.moves, experts), words),
    ]
