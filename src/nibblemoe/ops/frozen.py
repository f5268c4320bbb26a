"""One GEMM's frozen weights, as autograd needs them: a grouped product, and the same with each matrix transposed.

On a GPU a kernel multiplies by transposed FP4 weights. Otherwise a few experts at a time are dequantised, multiplied
and dropped, all inside one op, where the compiler cannot keep them. That waits for the device to learn the offsets.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from nibblemoe.kernels.spec import Packed, Unpacked, WeightSpec
from nibblemoe.ops.dense import grouped_matmul
from nibblemoe.ops.library import define, gpu_kernels
from nibblemoe.ops.packed import PackedWeight, dequantize_fp4, grouped_fp4_matmul

WEIGHTS_AT_ONCE = {"cuda": 1 << 26, "cpu": 1 << 19}  # 128 MB, or what stays in cache; but at least one expert


def working_dtype(device: torch.device) -> torch.dtype:
    """Of what passes between stages. Activations and gradients would leave float16's range on ordinary models."""
    return torch.bfloat16 if device.type == "cuda" else torch.float32


class FrozenFp4(NamedTuple):
    packed: Packed
    spec: str  # a `WeightSpec`

    def multiply(self, rows: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        """[M, K] to [M, N], with any bias. A row of no expert may hold anything."""
        return grouped_fp4_matmul(rows, PackedWeight(self.packed, self.spec), offsets)

    def multiply_transposed(self, rows: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        """[M, N] to [M, K]."""
        return _fp4_transposed_op(rows, offsets, self.packed.weights, self.packed.factors, self.spec)


class FrozenUnpacked(NamedTuple):
    stack: Unpacked
    block: int  # the columns under one scale

    def multiply(self, rows: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        out, bias = self._product(rows, offsets, False), self.stack.bias
        if bias is None:
            return out
        row = torch.arange(rows.shape[0], dtype=offsets.dtype, device=rows.device)
        return out.add_(bias[torch.searchsorted(offsets[1:-1], row, right=True)])

    def multiply_transposed(self, rows: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        return self._product(rows, offsets, True)

    def _product(self, rows: torch.Tensor, offsets: torch.Tensor, transposed: bool) -> torch.Tensor:
        weights, scales, _ = self.stack
        if weights.dtype == rows.dtype:
            return grouped_matmul(rows, weights.mT if transposed else weights, offsets)
        return _unpacked_op(rows, offsets, weights, scales, self.block, transposed)


Frozen = FrozenFp4 | FrozenUnpacked


def few_at_a_time(experts: int, size: int, device: torch.device) -> Iterator[slice]:
    """`size` is the number of weights in one."""
    step = max(1, WEIGHTS_AT_ONCE[device.type] // size)
    return (slice(first, min(first + step, experts)) for first in range(0, experts, step))


def _product_in_parts(
    rows: torch.Tensor, offsets: torch.Tensor, matrices: Callable[[slice], torch.Tensor], out: torch.Tensor
) -> torch.Tensor:
    """`offsets` are those of `sort_by_expert`. Experts without rows are not read, as far as their parts allow."""
    bounds = offsets.tolist()
    out[bounds[-1] :] = 0
    for experts in few_at_a_time(len(bounds) - 1, rows.shape[1] * out.shape[1], rows.device):
        if (start := bounds[experts.start]) < (end := bounds[experts.stop]):
            own = offsets[experts.start : experts.stop + 1] - start
            out[start:end] = grouped_matmul(rows[start:end], matrices(experts), own)
    return out


def _allocate_fp4(
    rows: torch.Tensor, offsets: torch.Tensor, weights: torch.Tensor, factors: torch.Tensor, spec: str
) -> torch.Tensor:
    return rows.new_empty((rows.shape[0], WeightSpec.from_text(spec).columns))


def _fp4_transposed(
    rows: torch.Tensor, offsets: torch.Tensor, weights: torch.Tensor, factors: torch.Tensor, spec: str
) -> torch.Tensor:
    packed, out = Packed(weights, factors, None), _allocate_fp4(rows, offsets, weights, factors, spec)
    if rows.is_cuda:
        if len(rows):
            gpu_kernels("lora.transposed").multiply(rows, WeightSpec.from_text(spec), packed, offsets, out)
        return out
    weight = PackedWeight(packed, spec)
    return _product_in_parts(rows, offsets, lambda part: dequantize_fp4(weight, rows.dtype, experts=part).mT, out)


def _allocate_unpacked(
    rows: torch.Tensor, offsets: torch.Tensor, weights: torch.Tensor, scales: torch.Tensor | None, block: int,
    transposed: bool,
) -> torch.Tensor:  # fmt: skip
    return rows.new_empty((rows.shape[0], weights.shape[2 if transposed else 1]))


def _unpacked(
    rows: torch.Tensor, offsets: torch.Tensor, weights: torch.Tensor, scales: torch.Tensor | None, block: int,
    transposed: bool,
) -> torch.Tensor:  # fmt: skip
    def matrices(experts: slice) -> torch.Tensor:
        values = weights[experts]
        if scales is not None:
            factors = scales[experts].repeat_interleave(block, 2)[..., : values.shape[2]]
            values = values.view(torch.float8_e4m3fn).float().mul_(factors)
        return values.to(rows.dtype).mT if transposed else values.to(rows.dtype)

    out = _allocate_unpacked(rows, offsets, weights, scales, block, transposed)
    return _product_in_parts(rows, offsets, matrices, out)


_fp4_transposed_op = define(
    "_grouped_fp4_matmul_transposed(Tensor rows, Tensor offsets, Tensor weights, Tensor factors, str spec) -> Tensor",
    _fp4_transposed,
    _allocate_fp4,
)
_unpacked_op = define(
    "_grouped_unpacked_matmul(Tensor rows, Tensor offsets, Tensor weights, Tensor? scales, int block, "
    "bool transposed) -> Tensor",
    _unpacked,
    _allocate_unpacked,
    waits=True,
)
