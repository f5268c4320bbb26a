"""The backward pass of the combine: each row gets its token's gradient times its weight, and gives its weight's."""

import torch
import triton
import triton.language as tl

from nibblemoe.kernels.gpu.runtime import launch, pdl
from nibblemoe.kernels.gpu.runtime.launch import Launch, contiguous
from nibblemoe.kernels.gpu.runtime.strides import power_of_two
from nibblemoe.kernels.tuning.device import Gpu


@triton.jit
def spread_rows(
    gradient: tl.tensor, rows: tl.tensor, routing_weights: tl.tensor, pair_to_row: tl.tensor, row_to_pair: tl.tensor,
    of_rows: tl.tensor, of_weights: tl.tensor, top_k: tl.tensor, H: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each row. It also looks at the pair of its own number, and clears that one if it has no row."""
    row = tl.program_id(0).to(tl.int64)
    pdl.wait(PDL)
    pair = tl.load(row_to_pair + row)
    weight, total = tl.load(routing_weights + pair, pair >= 0, 0.0).to(tl.float32), tl.zeros([BLOCK], tl.float32)
    for first in range(0, H, BLOCK):
        column = first + tl.arange(0, BLOCK)
        live = (pair >= 0) & (column < H)
        own = tl.load(gradient + (pair // top_k).to(tl.int64) * H + column, live, 0.0).to(tl.float32)
        total += own * tl.load(rows + row * H + column, live, 0.0).to(tl.float32)
        tl.store(of_rows + row * H + column, own * weight, column < H)
    tl.store(of_weights + pair, tl.sum(total, 0), pair >= 0)
    tl.store(of_weights + row, 0.0, tl.load(pair_to_row + row) < 0)


def schedule(gpu: Gpu, gradient: torch.Tensor, rows: torch.Tensor, *rest: torch.Tensor) -> list[Launch]:
    block = min(power_of_two(rows.shape[1]), 2048)
    arguments, warps = (gradient, rows, *rest, rest[0].shape[1]), max(1, block // 512)
    return [Launch(spread_rows, (len(rows), 1, 1), warps, arguments, (rows.shape[1], block), last=True)]


def spread(*tensors: torch.Tensor) -> None:
    launch.run(schedule, *map(contiguous, tensors))
