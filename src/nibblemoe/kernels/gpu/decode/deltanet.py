"""The gated delta rule. A head's state S [key size, value size] decays, and is corrected towards mapping k to v:

    S = exp(g) S;  S += k (beta (v - S^T k))^T;  out = S^T q

A step is one launch, from the convolution to the gated norm.
"""

import torch
import triton
import triton.language as tl

from nibblemoe.kernels import block
from nibblemoe.kernels.block import DeltaHeads
from nibblemoe.kernels.gpu.runtime import pdl
from nibblemoe.kernels.gpu.runtime.launch import Launch

_LENGTH, _STATE, _HISTORY = tl.constexpr(block.LENGTH), tl.constexpr(block.STATE), tl.constexpr(block.HISTORY)


@triton.jit
def channels_of(head: tl.tensor, D: tl.constexpr) -> tl.tuple:
    """Those of a value head's q, k and v."""
    of_q = head // (D.value_heads // D.key_heads) * D.key_size + tl.arange(0, D.key_size)
    of_v = 2 * D.key_heads * D.key_size + head * D.value_size + tl.arange(0, D.value_size)
    return of_q, of_q + D.key_heads * D.key_size, of_v


@triton.jit
def load_rates(a_log: tl.tensor, dt_bias: tl.tensor, head: tl.tensor) -> tl.tuple:
    return tl.exp(tl.load(a_log + head).to(tl.float32)), tl.load(dt_bias + head).to(tl.float32)


@triton.jit
def log_decay(a: tl.tensor, rates: tl.tuple) -> tl.tensor:
    time = a.to(tl.float32) + rates[1]
    grown = tl.exp(time)
    return -rates[0] * tl.where(time > 20, time, tl.where(time < -7, grown, tl.log(1 + grown)))


@triton.jit
def unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, len(x.shape) - 1, keep_dims=True) + 1e-6)


@triton.jit
def delta_step(
    qkv: tl.tensor, z: tl.tensor, b: tl.tensor, a: tl.tensor, taps: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor,
    gain: tl.tensor, cache: tl.tensor, progress: tl.tensor, out: tl.tensor, D: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The input of slot s lies in row s % taps of the history, so no program overwrites what another still reads."""
    head, sequence = tl.program_id(0), tl.program_id(1)
    column, own = tl.arange(0, D.value_size), sequence * D.value_heads + head
    states = tl.multiple_of(tl.load(cache + _STATE, cache_modifier=".cg").to(tl.pointer_type(tl.float32)), 16)
    states += own * (D.key_size * D.value_size) + tl.arange(0, D.key_size)[None, :] * D.value_size + column[:, None]
    history = tl.multiple_of(tl.load(cache + _HISTORY, cache_modifier=".cg").to(qkv.dtype), 16)
    history += sequence * (D.taps * D.channels)
    slot = tl.load(progress + 4 * sequence + _LENGTH, cache_modifier=".cg") - 1
    state, channels = tl.load(states, cache_modifier=".cg"), channels_of(head, D)
    earlier: tl.tuple = ()
    for part in tl.static_range(3):
        total = tl.zeros(channels[part].shape, tl.float32)
        for tap in tl.static_range(D.taps - 1):
            before = tl.load(history + (slot + 1 + tap) % D.taps * D.channels + channels[part], cache_modifier=".cg")
            total += before.to(tl.float32) * tl.load(taps + channels[part] * D.taps + tap).to(tl.float32)
        earlier += ((total, tl.load(taps + channels[part] * D.taps + D.taps - 1).to(tl.float32)),)
    rates, gains = load_rates(a_log, dt_bias, head), tl.load(gain + column).to(tl.float32)
    pdl.wait(PDL)
    gate = tl.load(z + own * D.value_size + column).to(tl.float32)
    own_a, own_b = tl.load(a + own), tl.load(b + own)
    raw: tl.tuple = ()
    mixed: tl.tuple = ()
    for part in tl.static_range(3):
        raw += (tl.load(qkv + sequence * D.channels + channels[part]),)
        summed = earlier[part][0] + raw[part].to(tl.float32) * earlier[part][1]
        mixed += (summed * tl.sigmoid(summed),)
    q, k = unit(mixed[0])[None, :] * D.key_size**-0.5, unit(mixed[1])[None, :]
    state *= tl.exp(log_decay(own_a, rates))
    state += ((mixed[2] - tl.sum(state * k, 1)) * tl.sigmoid(own_b.to(tl.float32)))[:, None] * k
    read = tl.sum(state * q, 1)
    read *= tl.rsqrt(tl.sum(read * read, 0) / D.value_size + D.eps) * gains
    tl.store(out + own * D.value_size + column, read * gate * tl.sigmoid(gate))
    tl.store(states, state)
    for part in tl.static_range(3):  # heads that share q and k store the same values
        tl.store(history + slot % D.taps * D.channels + channels[part], raw[part])


def step(
    heads: DeltaHeads, projected: tuple[torch.Tensor, ...], weights: tuple[torch.Tensor, ...], cache: torch.Tensor,
    progress: torch.Tensor, out: torch.Tensor,
) -> Launch:  # fmt: skip
    """`projected` are qkv, z, b and a; `weights` are the taps [channels, taps], A_log, dt_bias and the norm's gain."""
    warps = min(max(heads.key_size * heads.value_size // 4096, 1), 8)
    arguments = *projected, *weights, cache, progress, out
    return Launch(delta_step, (heads.value_heads, len(out), 1), warps, arguments, (heads,), last=True)
