"""The two element-wise steps around a peer's GEMMs, where vLLM's own are not in its MoE library.

Each is one launch and one pass over memory, as in vLLM, and skips the pairs whose expert is remote.
"""

import torch
import triton
import triton.language as tl

from nibblemoe.formats.activation import OAI_ALPHA, OAI_LIMIT

BLOCK = 1024


@triton.jit
def _activate_kernel(
    x_ptr, experts_ptr, bias_ptr, out_ptr, inner, ALPHA: tl.constexpr, LIMIT: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = column < inner
    if experts_ptr is not None:
        expert = tl.load(experts_ptr + row)
        live &= expert >= 0
    gate = tl.load(x_ptr + row * 2 * inner + column, live).to(tl.float32)
    up = tl.load(x_ptr + (row * 2 + 1) * inner + column, live).to(tl.float32)
    if bias_ptr is not None:
        gate += tl.load(bias_ptr + expert * 2 * inner + column, live).to(tl.float32)
        up += tl.load(bias_ptr + (expert * 2 + 1) * inner + column, live).to(tl.float32)
    if LIMIT is not None:
        gate = tl.minimum(gate, LIMIT)
        up = tl.clamp(up, -LIMIT, LIMIT) + 1
    tl.store(out_ptr + row * inner + column, gate * tl.sigmoid(ALPHA * gate) * up, live)


def activate(
    x: torch.Tensor, activation: str, experts: torch.Tensor | None = None, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Gate and up [pairs, 2I] to [pairs, I]. `experts` [pairs] is -1 for rows to skip, and indexes `bias` [E, 2I]."""
    pairs, inner = x.shape[0], x.shape[1] // 2
    alpha, limit = (OAI_ALPHA, OAI_LIMIT) if activation == "swiglu_oai" else (1.0, None)
    out = x.new_empty(pairs, inner)
    _activate_kernel[pairs, -(-inner // BLOCK)](x, experts, bias, out, inner, alpha, limit, BLOCK)
    return out


@triton.jit
def _combine_kernel(
    x_ptr, ids_ptr, weights_ptr, rows_ptr, bias_ptr, out_ptr, hidden, TOP_K: tl.constexpr, BLOCK: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        expert = tl.load(ids_ptr + pair)
        live = (column < hidden) & (expert >= 0)
        row = pair if rows_ptr is None else tl.load(rows_ptr + pair)
        term = tl.load(x_ptr + row * hidden + column, live, other=0.0).to(tl.float32)
        if bias_ptr is not None:
            term += tl.load(bias_ptr + expert * hidden + column, live, other=0.0).to(tl.float32)
        total += term * tl.load(weights_ptr + pair)
    tl.store(out_ptr + token * hidden + column, total, column < hidden)


def combine(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    pair_to_row: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """The weighted sum of each token's rows of x [pairs, H], after adding their experts' `bias` [E, H]."""
    (tokens, top_k), hidden = ids.shape, x.shape[1]
    out = x.new_empty(tokens, hidden)
    _combine_kernel[tokens, -(-hidden // BLOCK)](x, ids, weights, pair_to_row, bias, out, hidden, top_k, BLOCK)
    return out
