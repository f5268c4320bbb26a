"""Low-rank updates on rows in the experts' order, and their gradients. `offsets` are those of `sort_by_expert`."""

import torch
import triton
import triton.language as tl

from nibblemoe.kernels.gpu.gemm.common import Factor
from nibblemoe.kernels.gpu.runtime import launch, pdl
from nibblemoe.kernels.gpu.runtime.launch import Launch, contiguous
from nibblemoe.kernels.gpu.runtime.strides import power_of_two
from nibblemoe.kernels.gpu.runtime.tile_list import bins_for, own_tile, tile_count
from nibblemoe.kernels.tuning.device import Gpu

_ROWS = tl.constexpr(32)  # of a tile
_MOST_RANK = 64  # that one launch adds


def unaligned(**tensors: torch.Tensor | None) -> tuple[str, ...]:
    return tuple(name for name, each in tensors.items() if each is not None and each.data_ptr() % 16)


@triton.jit
def load_factor(
    stack: tl.tensor, expert: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    """[padded rank, COUNT], from column `first` on."""
    rank, column = tl.arange(0, F.padded)[:, None], first + tl.arange(0, COUNT)[None, :]
    stack += expert.to(tl.int64) * F.strides[0]
    return tl.load(stack + rank * F.strides[1] + column * F.strides[2], (rank < F.rank) & (column < F.size), 0.0)


@triton.jit
def add_low_rank(
    rows: tl.tensor, a: tl.tensor, b: tl.tensor, offsets: tl.tensor, thin: tl.tensor, out: tl.tensor,
    experts: tl.tensor, count: tl.tensor, whole_rank: tl.tensor, scale: tl.tensor,
    A: tl.constexpr, B: tl.constexpr, BINS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """thin = rows @ a[e].T, and unless `out` is None, out += scale * thin @ b[e]."""
    BLOCK: tl.constexpr = 2048 // A.padded
    pdl.wait(PDL)
    expert, first, size = own_tile(offsets, tl.program_id(0), experts, count, BINS, _ROWS)
    if size > 0:
        index, column = tl.arange(0, _ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
        row, rank = (first + index).to(tl.int64), tl.arange(0, A.padded)[None, :]
        acc = tl.zeros([_ROWS, tl.constexpr(A.padded)], tl.float32)
        for start in range(0, tl.where(expert < experts, A.size, 0), BLOCK):
            values = tl.load(rows + row * A.size + start + column, (index < size) & (start + column < A.size), 0.0)
            acc = tl.dot(values, load_factor(a, expert, start, BLOCK, A).to(values.dtype).T, acc)
        shrunk = acc.to(rows.dtype.element_ty)
        tl.store(thin + row * whole_rank + rank, shrunk, (index < size) & (rank < A.rank))
        if out is not None:
            for start in tl.range(0, tl.where(expert < experts, B.size, 0), BLOCK, num_stages=3):
                place, live = out + row * B.size + start + column, (index < size) & (start + column < B.size)
                update = tl.dot(shrunk, load_factor(b, expert, start, BLOCK, B).to(shrunk.dtype))
                tl.store(place, tl.load(place, live).to(tl.float32) + scale * update, live)


@triton.jit
def sum_outer(
    left: tl.tensor, right: tl.tensor, offsets: tl.tensor, out: tl.tensor, scale: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """out[e] = scale * left[rows of e].T @ right[rows of e], on a grid of blocks of N and of K by experts."""
    expert = tl.program_id(2)
    n, k = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)
    pdl.wait(PDL)
    acc, end = tl.zeros([BLOCK_N, BLOCK_K], tl.float32), tl.load(offsets + expert + 1)
    for first in range(tl.load(offsets + expert), end, 64):
        row = (first + tl.arange(0, 64)[:, None]).to(tl.int64)
        ours = tl.load(left + row * N + n[None, :], (row < end) & (n < N)[None, :], 0.0)
        acc = tl.dot(ours.T, tl.load(right + row * K + k[None, :], (row < end) & (k < K)[None, :], 0.0), acc)
    place = out + (expert.to(tl.int64) * N + n[:, None]) * K + k[None, :]
    tl.store(place, scale * acc, (n < N)[:, None] & (k < K)[None, :])


def schedule_add(
    gpu: Gpu, rows: torch.Tensor, a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor, scale: float,
    out: torch.Tensor | None, thin: torch.Tensor,
) -> list[Launch]:  # fmt: skip
    """a is [E, r, K] and b [E, N, r]."""
    (experts, rank, _), launches = a.shape, []
    grid, sizes = (tile_count(len(rows), experts, _ROWS.value), 1, 1), (experts, len(rows), rank, scale)
    for first in range(0, rank, _MOST_RANK):
        own_a, own_b, own_thin = (
            each if rank <= _MOST_RANK else each[:, first : first + _MOST_RANK] for each in (a, b.mT, thin)
        )
        arguments = rows, own_a, own_b, offsets, own_thin, out, *sizes
        constants, loose = (Factor.of(own_a), Factor.of(own_b), bins_for(experts)), unaligned(a=own_a, b=own_b)
        launches.append(Launch(add_low_rank, grid, 4, arguments, constants, loose, last=True))
    return launches


def schedule_outer(
    gpu: Gpu, left: torch.Tensor, right: torch.Tensor, offsets: torch.Tensor, scale: float, out: torch.Tensor
) -> list[Launch]:
    experts, *sizes = out.shape
    blocks = [min(max(16, power_of_two(size)), 128 if size == max(sizes) else 64) for size in sizes]
    grid = -(-sizes[0] // blocks[0]), -(-sizes[1] // blocks[1]), experts
    return [Launch(sum_outer, grid, 4, (left, right, offsets, out, scale), (*sizes, *blocks), last=True)]


def add(rows: torch.Tensor, *arguments: object) -> None:
    launch.run(schedule_add, contiguous(rows), *arguments)


def outer(
    left: torch.Tensor, right: torch.Tensor, offsets: torch.Tensor, scale: float, dtype: torch.dtype, out: torch.Tensor
) -> None:
    launch.run(schedule_outer, contiguous(left), contiguous(right), offsets, scale, out)
