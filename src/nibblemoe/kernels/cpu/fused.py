"""A layer as calls of the compiled kernel: sort the pairs, then run each GEMM on all threads.

The compiled code takes bare addresses. So every tensor is checked or made here, and stays referenced while it is used.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

import torch

from nibblemoe.kernels.cpu import jobs
from nibblemoe.kernels.cpu.stages import Stage, expert_stages, grouped_stage, linear_stage
from nibblemoe.kernels.cpu.threads import on_threads
from nibblemoe.kernels.spec import LayerSpec, LinearSpec, Packed

if TYPE_CHECKING:
    from nibblemoe.kernels.cpu.compiled import Kernel
    from nibblemoe.kernels.cpu.jit import Compiled

_SCRATCH_BYTES, _SMALL_SCRATCH_BYTES = 128 << 20, 8 << 20  # the most for a part of a batch; too little to cut further
_PAIRS_A_PASS = 80  # of an expert: enough to hide the dequantisation, and nearly always one run
_WORK_A_THREAD = 1 << 17  # fewer multiplications than this do not repay waking a thread
_TASKS_A_THREAD = 4  # so that a thread that is held up leaves its share to the others
_CPU = torch.device("cpu")


def run_experts(
    kernel: Kernel, layer: LayerSpec, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, up: Packed,
    down: Packed,
) -> torch.Tensor:  # fmt: skip
    first, second = expert_stages(layer)

    def run(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        batch = _Batch(kernel, layer.experts, ids, weights)
        return batch.second_gemm(second, down, batch.first_gemm(first, up, x))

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
        batch = _Batch(kernel, layer.experts, ids, weights)
        inner = batch.first_gemm(expert_stages(layer)[0], up, x).unflatten(0, ids.shape)
        inner = inner.bfloat16() if layer.precision == "w4a8" else inner
        return inner.where(((ids >= 0) & (ids < layer.experts))[..., None], 0)

    return _in_parts(run, _expert_parts(layer, *ids.shape), torch.float32, x, ids, weights)


def run_linear(kernel: Kernel, layer: LinearSpec, x: torch.Tensor, packed: Packed) -> torch.Tensor:
    """[T, G, K] to [T, G, N]. Each group of each token is a pair, whose expert is the group."""

    def run(x: torch.Tensor) -> torch.Tensor:
        ids = torch.arange(layer.groups, device=_CPU).expand(len(x), -1).reshape(-1, 1)
        out = _Batch(kernel, layer.groups, ids).first_gemm(linear_stage(layer), packed, x.flatten(0, 1))
        return out.view(len(x), layer.groups, layer.rows)

    scratch_bytes = 4 * len(x) * layer.groups * (2 * layer.columns + layer.rows)
    return _in_parts(run, _parts(scratch_bytes, len(x)), x.dtype, x)


def run_grouped(kernel: Kernel, layer: LayerSpec, x: torch.Tensor, ids: torch.Tensor, packed: Packed) -> torch.Tensor:
    """Row r by the up GEMM of expert ids[r], with no activation."""
    stage, matrices = grouped_stage(layer), torch.arange(layer.up.matrices, device=_CPU)
    apart = Packed(*(None if each is None else each.flatten(0, 1)[:, None] for each in packed))  # type: ignore[arg-type]

    def run(x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        batch = _Batch(kernel, stage.geometry.experts, ids[:, None] * len(matrices) + matrices)
        out = batch.first_gemm(stage, apart, x)
        return out.view(len(x), len(matrices) * layer.inner).masked_fill_(ids[:, None] < 0, 0)

    return _in_parts(run, _expert_parts(layer, len(x), len(matrices)), x.dtype, x, ids)


def run_row(kernel: Compiled, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    x, weight, bias = x.contiguous(), weight.contiguous(), None if bias is None else bias.contiguous()
    rows, columns = weight.shape
    out, threads = _allocate(torch.bfloat16, *x.shape[:-1], rows), _threads_for(rows * columns, torch.get_num_threads())
    job = jobs.Bf16Gemv(
        0, _TASKS_A_THREAD * threads, weight.data_ptr(), rows, columns, x.data_ptr(), _address(bias), out.data_ptr()
    )
    on_threads(kernel.address, jobs.pack(job), threads)
    return out


def _threads_for(multiplications: int, most: int) -> int:
    return max(1, min(most, multiplications // _WORK_A_THREAD))


def _expert_parts(layer: LayerSpec, tokens: int, top_k: int) -> int:
    floats = 2 * layer.hidden + top_k * (layer.inner + (layer.precision != "w4a16") * layer.hidden)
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


def _allocate(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=_CPU)


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class _Batch:
    """Tokens whose pairs are sorted into runs."""

    def __init__(self, kernel: Kernel, experts: int, ids: torch.Tensor, weights: torch.Tensor | None = None):
        self._kernel, (self._tokens, top_k), self._pairs = kernel, ids.shape, ids.numel()
        self._weights, ids = None if weights is None else weights.float().contiguous(), ids.long().contiguous()
        most_runs = min(experts, self._pairs) + self._pairs // jobs.LONGEST_RUN
        self._tables = _allocate(torch.int64, experts + 2 * self._pairs + 3 * most_runs)
        cursors = self._tables.data_ptr()
        self._slot_to_pair = cursors + 8 * experts
        self._slot_to_token = self._slot_to_pair + 8 * self._pairs
        self._runs = self._slot_to_token + 8 * self._pairs
        results = self._slot_to_pair, self._slot_to_token, self._runs
        job = jobs.Routing(ids.data_ptr(), self._pairs, top_k, experts, cursors, *results)
        self._run_count = kernel.route.call(jobs.pack(job))
        self._most_threads, self._panel_rows = torch.get_num_threads(), kernel.variant.instructions.panel_rows
        thread_floats = jobs.TILE_FLOATS + 2 * jobs.LONGEST_RUN * self._panel_rows
        self._scratch = _allocate(torch.float32, self._most_threads, thread_floats)

    def first_gemm(self, stage: Stage, packed: Packed, x: torch.Tensor) -> torch.Tensor:
        """[T, K] to float32 [pairs, N]. The rows of pairs that have no expert are not written."""
        stage.check(packed)
        kernel, x = self._kernel, x.contiguous()
        rows, out = x.float(), _allocate(torch.float32, self._pairs, stage.geometry.rows)
        if kernel.precision != "w4a16":
            rounded = _allocate(torch.float32, self._pairs, stage.geometry.columns)
            self._round(stage, packed, rows, self._slot_to_token, rounded, jobs.FP8)
            self._multiply(stage, packed, self._run_count, rounded, self._slot_to_pair, out)
        elif x.dtype == torch.bfloat16:
            self._multiply(stage, packed, self._run_count, rows, self._slot_to_token, out, True, self._paired(x))
        else:
            self._multiply(stage, packed, self._run_count, rows, self._slot_to_token, out)
        return out

    def second_gemm(self, stage: Stage, packed: Packed, inner: torch.Tensor) -> torch.Tensor:
        """[pairs, K], which may be overwritten, to float32 [T, N]."""
        stage.check(packed)
        if self._kernel.precision != "w4a16":
            self._round(stage, packed, inner, self._slot_to_pair, inner, jobs.FP8_FROM_BFLOAT16)
        out = _allocate(torch.float32, self._tokens, stage.geometry.rows)
        self._multiply(stage, packed, 1, inner, self._slot_to_pair, out)
        return out

    def _paired(self, x: torch.Tensor) -> torch.Tensor | None:
        """For the bfloat16 instruction, if there is one and it can take these values."""
        if not self._kernel.variant.bfloat16:
            return None
        pairs = _allocate(torch.bfloat16, *x.shape)
        usable = self._kernel.pair_up.call(jobs.pack(jobs.Pairing(x.data_ptr(), x.numel(), pairs.data_ptr())))
        return pairs if usable else None

    def _multiply(
        self, stage: Stage, packed: Packed, tasks_a_part: int, rows: torch.Tensor, slot_to_input: int,
        out: torch.Tensor, factor_last: bool = False, bfloat16_rows: torch.Tensor | None = None,
    ) -> None:  # fmt: skip
        threads = self._threads(stage)
        wanted = math.ceil(_TASKS_A_THREAD * threads / max(1, tasks_a_part)) if threads > 1 else 1
        parts = min(wanted, math.ceil(stage.geometry.rows / self._panel_rows))
        units = self._fp8_units(stage, packed) if self._kernel.variant.fp8 else None
        job = jobs.GemmJob(
            0, parts, ctypes.addressof(stage.gemm), self._kernel.panel.address, self._panel_rows,
            self._scratch.data_ptr(),
            packed.weights.data_ptr(), packed.factors.data_ptr(), _address(packed.bias), _address(units),
            self._runs, self._run_count, self._slot_to_pair, self._slot_to_token, _address(self._weights), self._tokens,
            rows.data_ptr(), slot_to_input, out.data_ptr(), factor_last, _address(bfloat16_rows),
        )  # fmt: skip
        on_threads(self._kernel.multiply.address, jobs.pack(job), threads)

    def _round(
        self, stage: Stage, packed: Packed, rows: torch.Tensor, slot_to_input: int, out: torch.Tensor, fp8: int
    ) -> None:
        """To FP4, or for w4a8 in the way that `fp8` names."""
        assert packed.input_scales is not None
        geometry, to = stage.geometry, fp8 if self._kernel.variant.fp8 else jobs.FP4
        job = jobs.Rounding(
            0, self._runs, self._run_count, self._slot_to_pair, slot_to_input, rows.data_ptr(), out.data_ptr(),
            geometry.columns, to, geometry.format.block, _address(self._weights), stage.weighs_first,
            packed.input_scales.data_ptr(), geometry.matrices,
        )  # fmt: skip
        on_threads(self._kernel.round_rows.address, jobs.pack(job), self._threads(stage))

    def _fp8_units(self, stage: Stage, packed: Packed) -> torch.Tensor:
        (_, matrices, strips, blocks, size), format = packed.weights.shape, stage.geometry.format
        units = _allocate(torch.float64, self._run_count, matrices)
        job = jobs.Survey(
            0, self._runs, self._run_count, packed.weights.data_ptr(), matrices, strips * blocks, format.block, size,
            _byte_units(format.scale_dtype).data_ptr(), units.data_ptr(),
        )  # fmt: skip
        on_threads(self._kernel.survey.address, jobs.pack(job), self._threads(stage))
        return units

    def _threads(self, stage: Stage) -> int:
        geometry = stage.geometry
        return _threads_for(self._pairs * geometry.matrices * geometry.rows * geometry.columns, self._most_threads)


@cache
def _byte_units(scale_dtype: torch.dtype) -> torch.Tensor:
    """For each scale byte, the power of two that puts it in [32, 64)."""
    values = torch.arange(256, dtype=torch.uint8, device=_CPU).view(scale_dtype).double()
    return values.new_tensor([2.0 ** (math.frexp(value)[1] - 6) for value in values.tolist()])
