"""The gated delta rule for many tokens, a chunk at a time, on the tensor cores.

With G the running sum of a chunk's log decays, its corrections U solve (I + A) U = beta (V - exp(G) K S), where A is
the strict lower triangle of beta K K^T exp(G_i - G_j). One launch solves that for all chunks at once, in terms of the
state S that each will start from. A second takes the state through them.
"""

import torch
import triton
import triton.language as tl

from nibblemoe.kernels import block
from nibblemoe.kernels.block import DeltaHeads
from nibblemoe.kernels.gpu.decode.deltanet import channels_of, load_rates, log_decay, unit
from nibblemoe.kernels.gpu.runtime import pdl
from nibblemoe.kernels.gpu.runtime.launch import Launch

_START = tl.constexpr(block.START)
_LEVELS = tl.constexpr(5)
_CHUNK = tl.constexpr(1 << _LEVELS.value)
_COLUMNS = 32  # of the state, in one program


@triton.jit
def _convolve(given: tl.tuple, token: tl.tensor, channel: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """Some channels of the tokens [C, 1], after SiLU. The inputs from `first` to `tokens` are not padding."""
    qkv, history, taps, first, tokens = given
    total = tl.zeros([_CHUNK, channel.shape[0]], tl.float32)
    for tap in tl.range(D.taps):
        at = token + tap - (D.taps - 1)
        rows = tl.where(at < 0, history + (at + D.taps) * D.channels, qkv + at * D.channels)
        inputs = tl.load(rows + channel[None, :], (at >= first) & (token < tokens), 0.0)
        total += inputs.to(tl.float32) * tl.load(taps + channel[None, :] * D.taps + tap).to(tl.float32)
    return total * tl.sigmoid(total)


@triton.jit
def _invert(lower: tl.tensor) -> tl.tensor:
    """(I + lower)^-1, from the inverses of ever larger blocks on the diagonal."""
    differing = tl.arange(0, _CHUNK)[:, None] ^ tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(differing == 0, 1.0, tl.where(differing == 1, -lower, 0.0))
    for level in tl.static_range(1, _LEVELS):
        inverse -= tl.dot(tl.dot(inverse, tl.where(differing >> level == 1, lower, 0.0)), inverse)
    return inverse


@triton.jit
def _block(chunk: tl.tensor, PARTS: tl.constexpr, WIDTH: tl.constexpr, column: tl.tensor) -> tl.tensor:
    """Offsets into the first part of scratch memory [chunks, PARTS, C, WIDTH]."""
    return chunk * (PARTS * _CHUNK * WIDTH) + (tl.arange(0, _CHUNK)[:, None] * WIDTH + column[None, :])


@triton.jit
def solve_chunks(
    qkv: tl.tensor, b: tl.tensor, a: tl.tensor, history: tl.tensor, taps: tl.tensor, a_log: tl.tensor,
    dt_bias: tl.tensor, progress: tl.tensor, keys: tl.tensor, values: tl.tensor, scores: tl.tensor, decays: tl.tensor,
    past: tl.tensor, tokens: tl.tensor, D: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """U = values - keys[0] S;  out = keys[1] S + scores U;  S = decay S + keys[2]^T U."""
    head, sequence, index = tl.program_id(1), tl.program_id(2).to(tl.int64), tl.arange(0, _CHUNK)
    chunk, token = (sequence * D.value_heads + head) * tl.num_programs(0) + tl.program_id(0), tl.program_id(0) * _CHUNK
    own, live = (sequence * tokens + token + index) * D.value_heads + head, token + index < tokens
    pdl.wait(PDL)
    first, channels = tl.load(progress + 4 * sequence + _START) - past, channels_of(head, D)
    given = qkv + sequence * tokens * D.channels, history + sequence * (D.taps * D.channels), taps, first, tokens
    beta = tl.sigmoid(tl.load(b + own, live, 0.0).to(tl.float32))
    steps = tl.where(live, log_decay(tl.load(a + own, live, 0.0), load_rates(a_log, dt_bias, head)), 0.0)
    sums, total = tl.cumsum(steps, 0), tl.sum(steps, 0)
    between = tl.exp(tl.where(index[:, None] >= index[None, :], sums[:, None] - sums[None, :], float("-inf")))
    keys += _block(chunk, 3, D.key_size, tl.arange(0, D.key_size))
    k = unit(_convolve(given, token + index[:, None], channels[1], D))
    tl.store(keys + 2 * _CHUNK * D.key_size, k * tl.exp(total - sums)[:, None])
    k = k.to(qkv.dtype.element_ty)
    q = unit(_convolve(given, token + index[:, None], channels[0], D)) * D.key_size**-0.5
    tl.store(keys + _CHUNK * D.key_size, q * tl.exp(sums)[:, None])
    tl.store(scores + _block(chunk, 1, _CHUNK, index), tl.dot(q.to(k.dtype), k.T) * between)
    solved = _invert(tl.where(index[:, None] > index[None, :], tl.dot(k, k.T) * between * beta[:, None], 0.0))
    tl.store(keys, tl.dot((solved * (beta * tl.exp(sums))[None, :]).to(k.dtype), k))
    v = _convolve(given, token + index[:, None], channels[2], D).to(k.dtype)
    values += _block(chunk, 1, D.value_size, tl.arange(0, D.value_size))
    tl.store(values, tl.dot((solved * beta[None, :]).to(k.dtype), v))
    tl.store(decays + chunk, tl.exp(total))


@triton.jit
def scan_chunks(
    keys: tl.tensor, values: tl.tensor, scores: tl.tensor, decays: tl.tensor, states: tl.tensor, out: tl.tensor,
    tokens: tl.tensor, D: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    head, sequence, chunks = tl.program_id(1), tl.program_id(2).to(tl.int64), tl.cdiv(tokens, _CHUNK)
    column, own = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), sequence * D.value_heads + head
    key, index = tl.arange(0, D.key_size), tl.arange(0, _CHUNK)
    states += (own * D.key_size + key[:, None]) * D.value_size + column[None, :]
    pdl.wait(PDL)
    state = tl.load(states)
    for step in range(chunks):
        chunk, token = own * chunks + step, step * _CHUNK + index[:, None]
        part, rounded = keys + _block(chunk, 3, D.key_size, key), state.to(out.dtype.element_ty)
        corrections = tl.load(values + _block(chunk, 1, D.value_size, column)) - tl.dot(tl.load(part), rounded)
        corrections = corrections.to(rounded.dtype)
        read = tl.dot(tl.load(part + _CHUNK * D.key_size), rounded)
        read = tl.dot(tl.load(scores + _block(chunk, 1, _CHUNK, index)), corrections, read)
        place = ((sequence * tokens + token) * D.value_heads + head) * D.value_size + column[None, :]
        tl.store(out + place, read, token < tokens)
        state = tl.dot(tl.load(part + 2 * _CHUNK * D.key_size).T, corrections, state * tl.load(decays + chunk))
    tl.store(states, state)


def prompt(
    heads: DeltaHeads, projected: tuple[torch.Tensor, ...], weights: tuple[torch.Tensor, ...], history: torch.Tensor,
    states: torch.Tensor, length: int, progress: torch.Tensor, out: torch.Tensor,
) -> list[Launch]:  # fmt: skip
    """`projected` are qkv, b and a; `weights` are the taps, A_log and dt_bias. `history` is in the order of time.

    `out` has yet to go through the norm.
    """
    batch, tokens, columns = len(states), len(out) // len(states), min(_COLUMNS, heads.value_size)
    grid = -(-tokens // _CHUNK.value), heads.value_heads, batch
    widths = 3 * heads.key_size, heads.value_size, _CHUNK.value
    scratch = *(out.new_empty((*grid, _CHUNK.value, width)) for width in widths), states.new_empty(grid)
    solving = *projected, history, *weights, progress, *scratch, length, tokens
    scanning, across = (*scratch, states, out, tokens), (heads.value_size // columns, *grid[1:])
    return [
        Launch(solve_chunks, grid, 4, solving, (heads,), stages=1),
        Launch(scan_chunks, across, 4, scanning, (heads, columns), last=True),
    ]
