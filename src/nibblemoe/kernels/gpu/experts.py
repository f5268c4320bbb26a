"""A layer on the GPU: choose the plan, cut the batch into parts, and run each part's launches."""

from collections.abc import Iterable, Iterator
from functools import cache

import torch

from nibblemoe.kernels import plan as plans
from nibblemoe.kernels.gpu.launch import Launch, Launcher
from nibblemoe.kernels.gpu.schedule import Call, launches
from nibblemoe.kernels.spec import LayerSpec, Packed

launcher = cache(Launcher)


def run_experts(
    layer: LayerSpec, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, up: Packed, down: Packed
) -> torch.Tensor:
    index = x.get_device()
    if index != torch.cuda.current_device():
        with torch.cuda.device(index):
            return run_experts(layer, x, ids, weights, up, down)
    out = x.new_empty(x.shape)
    tokens, top_k = ids.shape
    if tokens == 0:
        return out
    gpu, most = launcher(index), plans.tokens_at_once(layer, top_k)
    plan = plans.choose(layer, tokens, top_k, gpu.arch, x.dtype == torch.float16)
    whole = x, ids, weights, out
    parts = [whole] if tokens <= most else zip(*(t.tensor_split(-(-tokens // most)) for t in whole), strict=True)
    for rows, chosen, chosen_weights, target in parts:
        call = Call(layer, _aligned(rows), chosen.contiguous(), chosen_weights.contiguous(), up, down, target)
        gpu.run(launches(call, plan, gpu.arch, gpu.processors))
    return out


def _aligned(x: torch.Tensor) -> torch.Tensor:
    row_stride, column_stride = x.stride()
    if column_stride != 1 or row_stride % 8 or row_stride >> 34 or x.data_ptr() % 16:
        return x.new_empty(x.shape).copy_(x)
    return x


def warm_up(
    layer: LayerSpec, up: Packed, down: Packed, max_tokens: int, top_ks: Iterable[int], dtype: torch.dtype
) -> None:
    with torch.cuda.device(up.weights.device):
        gpu = launcher(up.weights.get_device())
        gpu.prepare(
            launch
            for top_k in top_ks
            for ids_dtype in (torch.int32, torch.int64)
            for weights_dtype in (torch.float32, dtype)
            for launch in possible_launches(
                layer, up, down, max_tokens, top_k, (dtype, ids_dtype, weights_dtype), gpu.arch
            )
        )


def possible_launches(
    layer: LayerSpec, up: Packed, down: Packed, max_tokens: int, top_k: int, dtypes: tuple[torch.dtype, ...], arch: int
) -> Iterator[Launch]:
    """On meta tensors, a launch of every binary that calls with these dtypes of x, ids and weights can need."""
    seen = set()
    for tokens in range(1, min(max_tokens, plans.largest_threshold(layer, top_k)) + 1):
        plan = plans.choose(layer, tokens, top_k, arch, dtypes[0] == torch.float16)
        if plan not in seen:
            seen.add(plan)
            shapes = (tokens, layer.hidden), (tokens, top_k), (tokens, top_k)
            x, ids, weights = (torch.empty(s, dtype=d, device="meta") for s, d in zip(shapes, dtypes, strict=True))
            yield from launches(Call(layer, x, ids, weights, up, down, x), plan, arch, 1)
