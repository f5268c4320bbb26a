"""A layer as calls of the compiled kernel, in parts that bound its scratch memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from nibblemoe.kernels.cpu.batch import Batch
from nibblemoe.kernels.cpu.queue import Queue
from nibblemoe.kernels.cpu.stages import Stage, expert_stages, grouped_stage, linear_stage
from nibblemoe.kernels.spec import LayerSpec, LinearSpec, Packed

if TYPE_CHECKING:
    from nibblemoe.kernels.cpu.compiled import Kernel

_SCRATCH_BYTES, _SMALL_SCRATCH_BYTES = 128 << 20, 8 << 20  # the most for a part of a batch; too little to cut further
_PAIRS_A_PASS = 80  # of an expert: enough to hide the dequantisation, and nearly always one run
_CPU = torch.device("cpu")


def run_experts(
    kernel: Kernel, layer: LayerSpec, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, up: Packed,
    down: Packed,
) -> torch.Tensor:  # fmt: skip
    first, second = expert_stages(layer)

    def run(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        batch = Batch(Queue(), kernel, layer.experts, ids, weights)
        return batch.second_gemm(second, down, _first_gemm(batch, first, up, x))

    return _in_parts(run, _expert_parts(layer, *ids.shape), x.dtype, x, ids, weights)


def activations(
    kernel: Kernel,
    layer: LayerSpec,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    up: Packed,
    down: Packed,
) -> torch.Tensor:
    """For checks: the very values that `run_experts` gives the down GEMM, [T, k, I], before they are rounded."""

    def run(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        batch = Batch(Queue(), kernel, layer.experts, ids, weights)
        inner = _first_gemm(batch, expert_stages(layer)[0], up, x).unflatten(0, ids.shape)
        inner = inner.bfloat16() if layer.precision == "w4a8" else inner
        return inner.where(((ids >= 0) & (ids < layer.experts))[..., None], 0)

    return _in_parts(run, _expert_parts(layer, *ids.shape), torch.float32, x, ids, weights)


def run_linear(kernel: Kernel, layer: LinearSpec, x: torch.Tensor, packed: Packed) -> torch.Tensor:
    """[T, G, K] to [T, G, N]. Each group of each token is a pair, whose expert is the group."""

    def run(x: torch.Tensor) -> torch.Tensor:
        ids = torch.arange(layer.groups, device=_CPU).expand(len(x), -1).reshape(-1, 1)
        out = _first_gemm(Batch(Queue(), kernel, layer.groups, ids), linear_stage(layer), packed, x.flatten(0, 1))
        return out.view(len(x), layer.groups, layer.rows)

    scratch_bytes = 4 * len(x) * layer.groups * (2 * layer.columns + layer.rows)
    return _in_parts(run, _parts(scratch_bytes, len(x)), x.dtype, x)


def run_grouped(kernel: Kernel, layer: LayerSpec, x: torch.Tensor, ids: torch.Tensor, packed: Packed) -> torch.Tensor:
    """Row r by the up GEMM of expert ids[r], with no activation."""
    stage, matrices = grouped_stage(layer), torch.arange(layer.up.matrices, device=_CPU)
    apart = Packed(*(None if each is None else each.flatten(0, 1)[:, None] for each in packed))  # type: ignore[arg-type]

    def run(x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        batch = Batch(Queue(), kernel, stage.geometry.experts, ids[:, None] * len(matrices) + matrices)
        out = _first_gemm(batch, stage, apart, x)
        return out.view(len(x), len(matrices) * layer.inner).masked_fill_(ids[:, None] < 0, 0)

    return _in_parts(run, _expert_parts(layer, len(x), len(matrices)), x.dtype, x, ids)


def _first_gemm(batch: Batch, stage: Stage, packed: Packed, x: torch.Tensor) -> torch.Tensor:
    return batch.first_gemms([(stage, packed)], x.float().contiguous(), x.dtype == torch.bfloat16)[0]


def _expert_parts(layer: LayerSpec, tokens: int, top_k: int) -> int:
    floats = 2 * layer.hidden + top_k * (layer.inner + (layer.precision in ("w4a8", "w4a4")) * layer.hidden)
    return _parts(4 * tokens * floats, tokens * top_k // layer.routed_experts)


def _parts(scratch_bytes: int, expert_pairs: int) -> int:
    """Small parts keep their scratch in the caches, but each one dequantises the weights again."""
    small = min(scratch_bytes // _SMALL_SCRATCH_BYTES, expert_pairs // _PAIRS_A_PASS)
    return max(1, small, math.ceil(scratch_bytes / _SCRATCH_BYTES))


def _in_parts(run: Callable[..., torch.Tensor], parts: int, dtype: torch.dtype, *given: torch.Tensor) -> torch.Tensor:
    if parts == 1:
        return run(*given).to(dtype)
    tokens, out = len(given[0]), None
    step = math.ceil(tokens / parts)
    for start in range(0, tokens, step):
        part = run(*(tensor[start : start + step] for tensor in given))
        out = part.new_empty((tokens, *part.shape[1:]), dtype=dtype) if out is None else out
        out[start : start + step] = part
        del part
    assert out is not None
    return out
