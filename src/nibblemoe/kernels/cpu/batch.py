"""The jobs of a layer: sort the pairs, prepare a GEMM's input, and multiply.

The compiled code takes bare addresses. So every tensor is checked or made here, and stays referenced while it is used.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import torch

from nibblemoe.kernels.cpu import jobs
from nibblemoe.kernels.cpu.queue import Queue
from nibblemoe.kernels.cpu.stages import Stage
from nibblemoe.kernels.spec import Packed

if TYPE_CHECKING:
    from nibblemoe.kernels.cpu.compiled import Kernel

_ROUNDING_WORK = 8  # the multiplications that take as long as rounding one value


class _Operand(NamedTuple):
    rows: torch.Tensor
    slot_to_row: int
    narrow: bool = False  # bfloat16 holds its values
    pairs: torch.Tensor | None = None  # from a pairing, like the next
    usable: torch.Tensor | None = None


class Batch:
    """Tokens whose pairs are sorted into runs. For a `Program`, ids are int64 and weights float32, both contiguous."""

    def __init__(
        self, queue: Queue, kernel: Kernel, experts: int, ids: torch.Tensor, weights: torch.Tensor | None = None
    ):
        self._queue, self._kernel, (self._tokens, top_k), self._pairs = queue, kernel, ids.shape, ids.numel()
        self._weights, ids = None if weights is None else weights.float().contiguous(), ids.long().contiguous()
        self._most_runs = min(experts, self._pairs) + self._pairs // jobs.LONGEST_RUN
        self._run_count = queue.empty(torch.int64, 1 + experts + 2 * self._pairs + 3 * self._most_runs)
        cursors = self._run_count.data_ptr() + 8
        self._slot_to_pair = cursors + 8 * experts
        self._slot_to_token = self._slot_to_pair + 8 * self._pairs
        self._runs = self._slot_to_token + 8 * self._pairs
        results = self._slot_to_pair, self._slot_to_token, self._runs, self._run_count
        queue.add(kernel.route, jobs.Routing(0, ids, self._pairs, top_k, experts, cursors, *results))

    def first_gemms(self, gemms: Sequence[tuple[Stage, Packed]], x: torch.Tensor, narrow: bool) -> list[torch.Tensor]:
        """Float32 [T, K] to float32 [pairs, N] for each. The rows of pairs that have no expert are not written.

        `narrow` says that bfloat16 holds the values of x.
        """
        shared, outs = self._operand(x, self._slot_to_token, narrow), list[torch.Tensor]()
        for stage, packed in gemms:
            stage.check(packed)
            operand, out = shared, self._queue.empty(torch.float32, self._pairs, stage.geometry.rows)
            if operand is None:
                operand = _Operand(self._queue.empty(torch.float32, self._pairs, x.shape[1]), self._slot_to_pair)
                self._round(stage, packed, x, self._slot_to_token, operand.rows, jobs.FP8)
            self._multiply(stage, packed, operand, out, beside=bool(outs) and shared is not None)
            outs.append(out)
        return outs

    def second_gemm(self, stage: Stage, packed: Packed, inner: torch.Tensor, may_round: bool = False) -> torch.Tensor:
        """[pairs, K], which may be overwritten, to float32 [T, N]. It `may_round` that to bfloat16, to be faster."""
        stage.check(packed)
        if (operand := self._operand(inner, self._slot_to_pair, may_round and self._pairs_up())) is None:
            operand = _Operand(inner, self._slot_to_pair)
            self._round(stage, packed, inner, self._slot_to_pair, inner, jobs.FP8_FROM_BFLOAT16)
        out = self._queue.empty(torch.float32, self._tokens, stage.geometry.rows)
        self._multiply(stage, packed, operand, out, beside=False)
        return out

    def _operand(self, rows: torch.Tensor, slot_to_row: int, narrow: bool) -> _Operand | None:
        """None if each pair must be rounded by itself."""
        queue, kernel, (count, columns) = self._queue, self._kernel, rows.shape
        if parts := kernel.variant.parts:
            stride = jobs.record_stride(columns // jobs.RECORD_COLUMNS * jobs.record_words(parts))
            records, work = queue.empty(torch.float32, count, stride), _ROUNDING_WORK * rows.numel()
            job = jobs.Recording(0, queue.tasks(work), rows, count, columns, records, stride)
            queue.add(kernel.write_records, job, work)
            return _Operand(records, slot_to_row)
        if kernel.precision != "w4a16":
            return None
        if not (narrow and self._pairs_up()):
            return _Operand(rows, slot_to_row, narrow)
        tasks = queue.tasks(work := _ROUNDING_WORK * rows.numel())
        pairs, usable = queue.empty(torch.bfloat16, count, columns), queue.empty(torch.int64, tasks)
        queue.add(kernel.pair_up, jobs.Pairing(0, tasks, rows, rows.numel(), pairs, usable), work)
        return _Operand(rows, slot_to_row, narrow, pairs, usable)

    def _pairs_up(self) -> bool:
        variant = self._kernel.variant
        return variant.bfloat16 and (not variant.instructions.amx or self._tokens > variant.instructions.streamed)

    def _multiply(self, stage: Stage, packed: Packed, operand: _Operand, out: torch.Tensor, beside: bool) -> None:
        queue, kernel, work = self._queue, self._kernel, self._work(stage)
        units = self._fp8_units(stage, packed) if kernel.variant.fp8 else None
        job = jobs.GemmJob(
            0, queue.tasks(work), stage.gemm, kernel.panel.address, kernel.variant.instructions.panel_rows,
            queue.scratch, packed.weights, packed.factors, packed.bias, units,
            self._runs, self._run_count, self._slot_to_pair, self._slot_to_token, self._weights, self._tokens,
            operand.rows, operand.slot_to_row, out, operand.narrow, operand.pairs, operand.usable,
            0 if operand.usable is None else len(operand.usable),
        )  # fmt: skip
        queue.add(kernel.multiply, job, work, beside=beside)

    def _round(
        self, stage: Stage, packed: Packed, rows: torch.Tensor, slot_to_row: int, out: torch.Tensor, fp8: int
    ) -> None:
        """To FP4, or for w4a8 in the way that `fp8` names."""
        assert packed.input_scales is not None
        geometry, to = stage.geometry, fp8 if self._kernel.variant.fp8 else jobs.FP4
        job = jobs.Rounding(
            0, self._runs, self._run_count, self._slot_to_pair, slot_to_row, rows, out, geometry.columns, to,
            geometry.format.block, self._weights, stage.weighs_first, packed.input_scales, geometry.matrices,
        )  # fmt: skip
        self._queue.add(self._kernel.round_rows, job, self._work(stage))

    def _fp8_units(self, stage: Stage, packed: Packed) -> torch.Tensor:
        (_, matrices, strips, blocks, size), format = packed.weights.shape, stage.geometry.format
        units = self._queue.empty(torch.float64, self._most_runs, matrices)
        job = jobs.Survey(
            0, self._runs, self._run_count, packed.weights, matrices, strips * blocks, format.block, size,
            _byte_units(format.scale_dtype), units,
        )  # fmt: skip
        self._queue.add(self._kernel.survey, job, self._work(stage))
        return units

    def _work(self, stage: Stage) -> int:
        geometry = stage.geometry
        return self._pairs * geometry.matrices * geometry.rows * geometry.columns


@cache
def _byte_units(scale_dtype: torch.dtype) -> torch.Tensor:
    """For each scale byte, the power of two that puts it in [32, 64)."""
    values = torch.arange(256, dtype=torch.uint8, device="cpu").view(scale_dtype).double()
    return values.new_tensor([2.0 ** (math.frexp(value)[1] - 6) for value in values.tolist()])
