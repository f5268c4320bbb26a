"""A layer on the GPU: choose the plan, cut the batch into parts, and run each part's launches."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import product

import torch

from nibblemoe.kernels.gpu.moe.schedule import Call, Schedule, schedule
from nibblemoe.kernels.gpu.runtime.launch import Launch, aligned, launcher
from nibblemoe.kernels.spec import LayerSpec, LowRank, Packed
from nibblemoe.kernels.tuning import fp4 as tuning
from nibblemoe.kernels.tuning.device import Gpu
from nibblemoe.kernels.tuning.plans import Plan


def run_experts(
    layer: LayerSpec, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, up: Packed, down: Packed,
    slots: torch.Tensor | None = None,
) -> torch.Tensor:  # fmt: skip
    device, out = launcher(x.get_device()), torch.empty_like(x, memory_format=torch.contiguous_format)
    for part in _parts(Call(layer, x, ids, weights, up, down, out, slots)):
        kinds = part.ids.shape, part.x.stride(0), x.dtype, ids.dtype, weights.dtype
        absent = up.bias is None, down.bias is None, slots is None
        given = part.x, part.ids, part.weights, *up, *down, part.out, slots
        device.repeat((layer, x.shape[0], kinds, absent), given, partial(_launches, device.gpu, part, x.shape[0]))
    return out


def run_adapted(
    layer: LayerSpec, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, up: Packed, down: Packed,
    updates: tuple[LowRank | None, LowRank | None],
) -> torch.Tensor:  # fmt: skip
    """A few tokens, always by the direct plan."""
    device, out = launcher(x.get_device()), x.new_empty(x.shape)
    for part in _parts(Call(layer, x, ids, weights, up, down, out)):
        plan = tuning.direct(layer, len(ids), ids.shape[1], device.gpu)
        device.run(schedule(device.gpu, part._replace(updates=updates), plan).launches)
    return out


def activations(
    layer: LayerSpec, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, up: Packed, down: Packed
) -> torch.Tensor:
    """For checks: what a call that rounds its GEMMs' inputs holds between them, [T, k, I], before rounding."""
    device, found = launcher(x.get_device()), [x.new_empty((0, layer.inner), dtype=torch.bfloat16)]
    for call in _parts(Call(layer, x, ids, weights, up, down, x.new_empty(x.shape))):
        part = _schedule(device.gpu, call, len(x))
        assert part.pair_to_row is not None
        device.run(part.launches)
        stored = part.activations[part.pair_to_row].where(part.pair_to_row[:, None] >= 0, 0)
        if part.permuted:
            stored = stored.view(len(stored), -1, 8, 4, 2).transpose(2, 3).flatten(1)
        found.append(stored[:, : layer.inner])
    return torch.cat(found).unflatten(0, ids.shape)


def _parts(call: Call) -> Iterator[Call]:
    layer, x, ids, weights, up, down, out, slots, _ = call
    tokens, top_k = ids.shape
    if tokens == 0:
        return
    whole, most = (x, ids, weights, out), tuning.tokens_at_once(layer, top_k)
    parts = [whole] if tokens <= most else zip(*(t.tensor_split(-(-tokens // most)) for t in whole), strict=True)
    for rows, chosen, chosen_weights, target in parts:
        yield Call(layer, aligned(rows), chosen.contiguous(), chosen_weights.contiguous(), up, down, target, slots)


def _schedule(gpu: Gpu, part: Call, tokens: int) -> Schedule:
    """Every part takes the plan of the whole batch."""
    return schedule(gpu, part, tuning.experts(part.layer, tokens, part.ids.shape[1], gpu, part.x.dtype == torch.half))


def _launches(gpu: Gpu, part: Call, tokens: int) -> list[Launch]:
    return _schedule(gpu, part, tokens).launches


def warm_up(
    layer: LayerSpec, up: Packed, down: Packed, max_tokens: int, top_ks: Iterable[int], dtype: torch.dtype
) -> None:
    device = launcher(up.weights.get_device())
    cases = product(top_ks, product([dtype], (torch.int32, torch.int64), (torch.float32, dtype)))
    device.prepare(each for case in cases for each in possible_launches(layer, up, down, max_tokens, *case, device.gpu))


def possible_launches(
    layer: LayerSpec, up: Packed, down: Packed, max_tokens: int, top_k: int, dtypes: tuple[torch.dtype, ...], gpu: Gpu
) -> Iterator[Launch]:
    """A launch of every binary that calls with these dtypes of x, ids and weights can need."""
    counts = range(1, min(max_tokens, tuning.largest_threshold(layer, top_k, gpu)) + 1)
    for plan in dict.fromkeys(tuning.experts(layer, count, top_k, gpu, dtypes[0] == torch.float16) for count in counts):
        yield from meta_launches(layer, up, down, top_k, dtypes, plan, gpu)


def meta_launches(
    layer: LayerSpec, up: Packed, down: Packed, top_k: int, dtypes: tuple[torch.dtype, ...], plan: Plan, gpu: Gpu
) -> list[Launch]:
    """A plan's launches on meta tensors: to compile, not to run."""
    widths = layer.hidden, top_k, top_k
    x, ids, weights = (torch.empty(1, w, dtype=d, device="meta") for w, d in zip(widths, dtypes, strict=True))
    return schedule(gpu, Call(layer, x, ids, weights, up, down, x), plan).launches
