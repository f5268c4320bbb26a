"""Adapters and the backward pass; and the cache of offloaded experts, with the GEMMs that read from it."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from nibblemoe.formats.activation import Activation
from nibblemoe.kernels.gpu.lora import grouped, spread, step, transposed
from nibblemoe.kernels.gpu.moe import cache
from nibblemoe.kernels.gpu.moe.schedule import Call, schedule
from nibblemoe.kernels.gpu.runtime.launch import Launch
from nibblemoe.kernels.spec import LayerSpec, LowRank
from nibblemoe.kernels.tuning import fp4 as rules
from nibblemoe.kernels.tuning.device import Gpu
from tools.tiles import packed_on_meta

_PLAIN = LayerSpec("nvfp4", 128, 2048, 768, True, Activation.checked("silu", None, None, gated=True))
_RAGGED = replace(_PLAIN, format="mxfp4", experts=1000, hidden=7200, inner=736, full_range_up=True)


def _meta(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def launches(gpu: Gpu, everything: bool) -> Iterator[Launch]:
    for layer, rank in [(_PLAIN, 16), (_RAGGED, 3), (_PLAIN, 128)][: 3 if everything else 1]:
        up, down = (packed_on_meta(side, layer is _RAGGED) for side in (layer.up, layer.down))
        x, ids, weights = _meta(1, layer.hidden), _meta(1, 8, dtype=torch.int32), _meta(1, 8, dtype=torch.float32)
        call, experts = Call(layer, x, ids, weights, up, down, x), layer.experts
        sizes = (2 * layer.inner, layer.hidden), (layer.hidden, layer.inner)
        updates = [LowRank(_meta(experts, rank, k), _meta(experts, rank, n).mT, 1.0) for n, k in sizes]
        adapted = schedule(gpu, call._replace(updates=tuple(updates)), rules.direct(layer, 1, 8, gpu)).launches
        yield from adapted if everything else adapted[:2]
        (a, b, *_), thin, sums = updates[0], _meta(8, rank), _meta(8, 2 * layer.inner)
        yield step.expand_launch([(thin, b[0], 1.0, sums)])
        yield from grouped.schedule_add(gpu, x, a, b, offsets := ids.new_empty(experts + 1), 1.0, sums, thin)
        yield from grouped.schedule_outer(gpu, sums, thin, offsets, 1.0, b)
        yield from transposed.schedule(gpu, sums, layer.weights[0], up, offsets, x)
        yield from spread.schedule(gpu, x, x, weights, ids, ids, x, weights)
        longs = _meta(4, dtype=torch.int64)
        tables = cache.Tables(ids.new_empty(2, experts), offsets, longs, longs, offsets)
        yield from cache.fetch(gpu, ids, 0, tables, *[(up.weights, down.weights)] * 2)
        for tokens in (1, 30, 200, 900, 9000) if everything else ():
            plan = rules.experts(layer, tokens, 8, gpu, False)
            yield from schedule(gpu, call._replace(slots=offsets), plan).launches
