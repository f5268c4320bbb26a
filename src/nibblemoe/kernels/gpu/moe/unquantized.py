"""The launches and the scratch memory of the grouped GEMM and of the experts with FP8 or 16-bit weights.

    grouped_matmul   list tiles, GEMM
    experts          sort, list tiles, gate and up with the activation, down, combine

Activations would overflow float16 on ordinary models, so they are bfloat16. Only for a down GEMM in float16 with no
bias are they written as float32 and then scaled into range, row by row.
"""

import torch

from nibblemoe.formats.activation import Activation, Curve
from nibblemoe.kernels.gpu.gemm.unquantized import Matrices, grouped_gemm, list_tiles, rescale_to_fp16
from nibblemoe.kernels.gpu.moe.permute import COLUMNS, WARPS, schedule_combine, schedule_sort
from nibblemoe.kernels.gpu.runtime import launch
from nibblemoe.kernels.gpu.runtime.launch import Launch
from nibblemoe.kernels.gpu.runtime.strides import VECTOR, alignment, as_rows, power_of_two, row_strides
from nibblemoe.kernels.spec import Unpacked, UnpackedSpec
from nibblemoe.kernels.tuning import unquantized as tuning
from nibblemoe.kernels.tuning.device import Gpu
from nibblemoe.kernels.tuning.unquantized import Tile

PAIRS_AT_ONCE = 2**17  # which bounds the scratch memory


def _list(gpu: Gpu, offsets: torch.Tensor, rows: int, tile: Tile, *, zero_rest: bool) -> tuple[Launch, torch.Tensor]:
    experts, block_m = len(offsets) - 1, tile.block_ms[-1]
    capacity = min(rows, rows // block_m + experts + 2 * zero_rest)
    tiles = offsets.new_empty((capacity, 4), dtype=torch.int32)
    bins = power_of_two(experts + 2)
    arguments = offsets, tiles, rows, capacity, gpu.unquantized_band
    constants = bins, block_m, zero_rest
    warps = min(max(bins // 512, 1), 16)
    return Launch(list_tiles, (experts + 2, 1, 1), warps, arguments, constants, ("offsets",)), tiles


def _gemm(
    gpu: Gpu, tile: Tile, x: torch.Tensor, stack: Unpacked, tiles: torch.Tensor, out: torch.Tensor, *, block: int = 0,
    row_to_pair: torch.Tensor | None = None, input_weights: torch.Tensor | None = None,
    activation: Curve | None = None, last: bool = False,
) -> Launch:  # fmt: skip
    weight = stack.weights
    (rows, n), (_, stored_rows, k) = out.shape, weight.shape
    matrices = Matrices(n, k, weight.stride(), activation, stored_rows // n, block)
    unit, unaligned = alignment(x=x)
    along = weight if weight.stride(2) == 1 else weight.mT
    if unaligned or alignment(weight=along)[1] or along.stride(2) != 1 or along.shape[2] % VECTOR or k % VECTOR:
        tile, unaligned = tuning.for_unaligned_loads(tile, gpu), ("x", "weight")
    if weight.dtype != x.dtype:
        tile = tuning.for_converted_weights(tile, block if block < k else 0)
    grid = len(tiles) * -(-n * matrices.parts // tile.block_n), 1, 1
    arguments = x, row_to_pair, input_weights, *stack, tiles, out, rows // len(x), *row_strides(unit, x)
    constants = matrices, tile, unit
    return Launch(grouped_gemm, grid, tile.warps, arguments, constants, unaligned, tile.stages, last)


def schedule_matmul(
    gpu: Gpu, rows: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor, out: torch.Tensor
) -> list[Launch]:
    tile = tuning.choose(len(rows), len(weight), rows.shape[1], gpu)
    listing, tiles = _list(gpu, offsets, len(rows), tile, zero_rest=True)
    return [listing, _gemm(gpu, tile, rows, Unpacked(weight), tiles, out, last=True)]


def schedule_experts(
    gpu: Gpu, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, up: Unpacked, down: Unpacked,
    layer: UnpackedSpec, out: torch.Tensor,
) -> list[Launch]:  # fmt: skip
    pairs, (experts, hidden, size) = ids.numel(), down.weights.shape
    order = [ids.new_empty(shape, dtype=torch.int32) for shape in (ids.shape, pairs, experts, experts + 1)]
    pair_to_row, row_to_pair, _, offsets = order
    first, second = (tuning.choose(1 if layer.batch_invariant else pairs, experts, k, gpu) for k in (hidden, size))
    listing, tiles = _list(gpu, offsets, pairs, first, zero_rest=False)
    if first.block_ms[-1] != second.block_ms[-1]:
        raise ValueError("an override must give a layer's two GEMMs the same largest `block_ms`")
    between = x.dtype if down.weights.dtype == x.dtype and down.bias is None else torch.bfloat16
    inner, rows = (x.new_empty((pairs, width), dtype=between) for width in (size, hidden))
    activated = torch.empty_like(inner, dtype=torch.float32) if between == torch.float16 else inner
    launches = [*schedule_sort(gpu, ids, *order, last=False), listing]
    before, weights = (weights, torch.ones_like(weights)) if layer.weight_on_input else (None, weights)
    launches.append(
        _gemm(
            gpu, first, x, up, tiles, activated, block=layer.up_block, row_to_pair=row_to_pair, input_weights=before,
            activation=layer.activation.curve,
        )
    )  # fmt: skip
    if activated is not inner:
        scaled_weights = weights.new_empty(weights.shape, dtype=torch.float32)
        arguments = activated, pair_to_row, weights, inner, scaled_weights
        launches.append(Launch(rescale_to_fp16, (pairs, 1, 1), WARPS, arguments, (size, COLUMNS)))
        weights = scaled_weights
    launches.append(_gemm(gpu, second, inner, down, tiles, rows, block=layer.down_block))
    return launches + schedule_combine(gpu, rows, pair_to_row, weights, out)


def grouped_matmul(rows: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor, out: torch.Tensor) -> None:
    launch.run(schedule_matmul, as_rows(rows), weight, offsets.contiguous(), out)


def dense_experts(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor,
    name: str, limit: float | None, out: torch.Tensor,
) -> None:  # fmt: skip
    layer = UnpackedSpec(Activation.checked(name, limit, None, gated=True))
    run_experts(x, ids, weights, Unpacked(gate_up), Unpacked(down), layer, out)


def run_experts(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, up: Unpacked, down: Unpacked, layer: UnpackedSpec,
    out: torch.Tensor,
) -> None:  # fmt: skip
    if not ids.numel():
        out.zero_()
        return
    x, ids, weights = as_rows(x), ids.contiguous(), weights.contiguous()
    step = -(-PAIRS_AT_ONCE // (8 * ids.shape[1])) * 8  # so that every part of `out` is aligned
    for first in range(0, len(x), step):
        part = slice(first, first + step)
        launch.run(schedule_experts, x[part], ids[part], weights[part], up, down, layer, out[part])
