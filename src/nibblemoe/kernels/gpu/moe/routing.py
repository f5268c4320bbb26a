"""The router in one launch: a warp to a token, which takes the best expert that is left, k times.

Experts are ranked as integers that order as their float32 keys do. NaN then has a place in the order, a value below
every key is free to mark what cannot be chosen, and a warp's maximum is one instruction.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from nibblemoe.kernels.gpu.runtime import launch, pdl
from nibblemoe.kernels.gpu.runtime.launch import Launch
from nibblemoe.kernels.gpu.runtime.strides import as_rows, power_of_two
from nibblemoe.kernels.tuning.device import Gpu

_FIRST, _GONE = tl.constexpr(2**31 - 1), tl.constexpr(-(2**31))
_EXPERTS_PER_WARP = 512


@dataclass(frozen=True)
class Rule:
    """The compile-time description of a router. Each group is padded to a power of two, and so is their number."""

    scoring: str
    renormalize: bool
    top_k: int
    groups: int
    top_groups: int
    size: int  # of a group

    @property
    def padded_k(self) -> int:
        return power_of_two(self.top_k)

    @property
    def padded_groups(self) -> int:
        return power_of_two(self.groups)

    @property
    def padded_size(self) -> int:
        return power_of_two(self.size)


@triton.jit
def _flip(bits: tl.tensor) -> tl.tensor:
    """Between a float's bits and its rank, either way."""
    return bits ^ (bits >> 31 & _FIRST)


@triton.jit
def _rank(keys: tl.tensor, live: tl.tensor) -> tl.tensor:
    ranks = tl.where(keys == 0, 0, _flip(keys.to(tl.int32, bitcast=True)))  # -0 ties with 0
    return tl.where(live, tl.where(keys != keys, _FIRST, ranks), _GONE)


@triton.jit
def _best(ranks: tl.tensor, names: tl.tensor) -> tl.tensor:
    """The lowest name among the highest ranks."""
    return tl.min(tl.where(ranks == tl.max(ranks, 0), names, _FIRST), 0)


@triton.jit
def _keep_best_groups(ranks: tl.tensor, R: tl.constexpr) -> tl.tensor:
    ranks = ranks.reshape(R.padded_groups, R.padded_size)
    first = tl.max(ranks, 1)
    is_first = ranks == first[:, None]
    second = tl.where(tl.sum(is_first.to(tl.int32), 1) > 1, first, tl.max(tl.where(is_first, _GONE, ranks), 1))
    group = tl.arange(0, R.padded_groups)
    merit = _flip(first).to(tl.float32, bitcast=True) + _flip(second).to(tl.float32, bitcast=True)
    merit = _rank(merit, group < R.groups)
    for _ in range(R.top_groups):
        merit = tl.where(group == _best(merit, group), _GONE, merit)
    return tl.where(merit[:, None] == _GONE, ranks, _GONE).reshape(R.padded_groups * R.padded_size)


@triton.jit
def _score(logits: tl.tensor, top: tl.tensor, total: tl.tensor, R: tl.constexpr) -> tl.tensor:
    """The last two round as PyTorch's do. The faster approximations would break near-ties the other way."""
    if R.scoring == "softmax":
        return tl.exp(logits - top) / total
    elif R.scoring == "sigmoid":
        return tl.div_rn(1.0, 1 + libdevice.exp(-logits))
    else:
        tl.static_assert(R.scoring == "sqrt_softplus")
        return tl.sqrt_rn(tl.where(logits > 20, logits, libdevice.log1p(libdevice.exp(logits))))


@triton.jit
def route_kernel(
    logits: tl.tensor, bias: tl.tensor, ids: tl.tensor, padding: tl.tensor, topk_ids: tl.tensor,
    topk_weights: tl.tensor, scale: tl.tensor, stride: tl.tensor, R: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A token whose byte of `padding` is set gets no experts."""
    token = tl.program_id(0).to(tl.int64)
    place, slot = tl.arange(0, R.padded_groups * R.padded_size), tl.arange(0, R.padded_k)
    group, member = place // R.padded_size, place % R.padded_size
    expert, live = group * R.size + member, (group < R.groups) & (member < R.size)
    logits += token * stride
    pdl.wait(PDL)
    keys = tl.load(logits + expert, live, float("-inf")).to(tl.float32)
    real = True if padding is None else tl.load(padding + token) == 0
    shift = 0.0 if bias is None else tl.load(bias + expert, live).to(tl.float32)
    top = tl.max(keys, 0)
    total = tl.sum(tl.exp(keys - top), 0)
    if ids is not None:
        given = tl.load(ids + token * R.top_k + slot, slot < R.top_k, -1)
        chosen = tl.where((given >= 0) & (given < R.groups * R.size), given, -1).to(tl.int32)
    else:
        if bias is not None or R.groups > 1:
            keys = _score(keys, top, total, R) + shift
        ranks = _rank(keys, live)
        if R.groups > 1:
            ranks = _keep_best_groups(ranks, R)
        chosen = tl.full([R.padded_k], -1, tl.int32)
        for turn in tl.range(R.top_k, loop_unroll_factor=min(R.top_k, 16)):
            best = _best(ranks, expert)
            ranks = tl.where(expert == best, _GONE, ranks)
            chosen = tl.where(slot == turn, best, chosen)
    if padding is not None:
        chosen = tl.where(real, chosen, -1)
    weights = tl.where(chosen >= 0, _score(tl.load(logits + chosen, chosen >= 0).to(tl.float32), top, total, R), 0.0)
    if R.renormalize:
        weights /= tl.sum(weights, 0) + 1e-20
    tl.store(topk_ids + token * R.top_k + slot, chosen, slot < R.top_k)
    tl.store(topk_weights + token * R.top_k + slot, weights * scale, slot < R.top_k)


def schedule(
    gpu: Gpu, logits: torch.Tensor, bias: torch.Tensor | None, ids: torch.Tensor | None,
    topk_ids: torch.Tensor, topk_weights: torch.Tensor,
    scoring: str, renormalize: bool, groups: int, top_groups: int, scale: float, padding: torch.Tensor | None = None,
) -> list[Launch]:  # fmt: skip
    if top_groups == groups:
        groups = top_groups = 1
    rule = Rule(scoring, renormalize, topk_ids.shape[1], groups, top_groups, logits.shape[1] // groups)
    warps = min(max(rule.padded_groups * rule.padded_size // _EXPERTS_PER_WARP, 1), 16)
    arguments = logits, bias, ids, padding, topk_ids, topk_weights, scale, logits.stride(0)
    loose = "logits", "bias", "padding"
    return [Launch(route_kernel, (len(logits), 1, 1), warps, arguments, (rule,), loose, last=True)]


def route(logits: torch.Tensor, bias: torch.Tensor | None, ids: torch.Tensor | None, top_k: int, *rest: object) -> None:
    *rule, topk_ids, topk_weights = rest
    bias, ids = (None if each is None else each.contiguous() for each in (bias, ids))
    launch.run(schedule, as_rows(logits), bias, ids, topk_ids, topk_weights, *rule)
