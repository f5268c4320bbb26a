"""out[t] = sum over k of weight[t, k] * rows[pair_to_row[t, k]], in float32 and in the order of k."""

import triton
import triton.language as tl

from nibblemoe.kernels.gpu.runtime import pdl

WARPS = 4
COLUMNS = 1024


@triton.jit
def combine(
    rows: tl.tensor, pair_to_row: tl.tensor, routing_weights: tl.tensor, out: tl.tensor, hidden_16: tl.tensor,
    TOP_K: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`routing_weights` is None if they were applied to the input. `rows` is padded to a multiple of 64 columns."""
    hidden = hidden_16 * 16
    width = (hidden + 63) // 64 * 64
    across = (hidden + COLUMNS - 1) // COLUMNS
    token = tl.program_id(0) // across
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    slots: tl.tuple = ()
    for slot in tl.static_range(TOP_K):
        sorted_row = tl.load(pair_to_row + token * TOP_K + slot, cache_modifier=".cg")
        weight = 1.0 if routing_weights is None else tl.load(routing_weights + token * TOP_K + slot).to(tl.float32)
        slots += ((sorted_row, weight),)
    pdl.wait(PDL)
    total = tl.zeros([COLUMNS], tl.float32)
    for slot in tl.static_range(TOP_K):
        sorted_row, weight = slots[slot]
        row = tl.load(rows + sorted_row * width + column, (sorted_row >= 0) & (column < hidden), 0.0)
        total += row.to(tl.float32) * tl.where(sorted_row >= 0, weight, 0.0)
    tl.store(out + token * hidden + column, total, column < hidden)
