"""out[t] = sum over k of weight[t, k] * rows[pair_to_row[t, k]], in float32 and in the order of k."""

import triton
import triton.language as tl

from nibblemoe.kernels.gpu.runtime import pdl

WARPS = 4
COLUMNS = 1024
_EXACT = tl.constexpr(16)


def slots_for(top_k: int) -> int:
    """The usual values of k have a binary each. Larger ones share, so that warming up for every k stays quick."""
    return top_k if top_k <= _EXACT.value else -(-top_k // 8) * 8


@triton.jit
def combine(
    rows: tl.tensor, pair_to_row: tl.tensor, routing_weights: tl.tensor, out: tl.tensor, hidden_16: tl.tensor,
    top_k: tl.tensor, SLOTS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`routing_weights` is None if they were applied to the input. `rows` is padded to a multiple of 64 columns."""
    hidden = hidden_16 * 16
    width = (hidden + 63) // 64 * 64
    across = (hidden + COLUMNS - 1) // COLUMNS
    token = tl.program_id(0) // across
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    first = token * (SLOTS if SLOTS <= _EXACT else top_k)
    slots: tl.tuple = ()
    for slot in tl.static_range(SLOTS):
        pair = first + (slot if slot < _EXACT else tl.minimum(slot, top_k - 1))
        sorted_row = tl.load(pair_to_row + pair, cache_modifier=".cg")
        if slot >= _EXACT:
            sorted_row = tl.where(slot < top_k, sorted_row, -1)
        weight = 1.0 if routing_weights is None else tl.load(routing_weights + pair).to(tl.float32)
        slots += ((sorted_row, weight),)
    pdl.wait(PDL)
    total = tl.zeros([COLUMNS], tl.float32)
    for slot in tl.static_range(SLOTS):
        sorted_row, weight = slots[slot]
        live = (sorted_row >= 0) & (column < hidden)
        row = tl.load(rows + sorted_row * width + column, live, 0.0, eviction_policy="evict_first")
        total += row.to(tl.float32) * tl.where(sorted_row >= 0, weight, 0.0)
    tl.store(out + token * hidden + column, total, column < hidden)
