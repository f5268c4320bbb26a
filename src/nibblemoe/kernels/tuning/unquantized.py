"""The tiles of the GEMM with 16-bit weights, from a sweep on an H100 with 8 to 128 experts of 768 to 14336 rows."""

import math
from dataclasses import dataclass, replace

from nibblemoe.kernels.tuning.device import Gpu
from nibblemoe.kernels.tuning.planner import planner


@dataclass(frozen=True)
class Tile:
    """A program multiplies up to `block_ms[-1]` rows of one expert by `block_n` of its weight rows.

    It runs at the least block_m that holds its rows, so an expert's last few rows cost little.
    """

    block_ms: tuple[int, ...]
    block_n: int
    block_k: int
    warps: int
    stages: int


@planner("unquantized", Tile, lambda tile, *_: {"`block_ms` must rise": list(tile.block_ms) != sorted(tile.block_ms)})
def choose(rows: int, experts: int, k: int, gpu: Gpu) -> Tile:
    """`block_ms` does not depend on k, so a layer's two GEMMs share one list of tiles."""
    few, some, many = (each * experts for each in gpu.unquantized_rows)
    if rows <= few:  # few programs, so each needs many loads in flight
        return Tile((16,), 64, 128, 4, 8 if gpu.wgmma and k >= 2048 else 4)
    if rows <= some:
        return Tile((16, 32, 64), 64, 128, 4, 3)
    if rows <= many or not gpu.wgmma:  # the others get tiles that fit 99 KB of shared memory
        return Tile((32, 64, 128), 128, 64, 8, 3)
    return Tile((32, 64, 128), 256, 64, 8, 4)


def for_converted_weights(tile: Tile, block: int) -> Tile:
    """FP8 weights pass through registers as float32, so fewer fit. A step stays under one scale of `block` columns."""
    step = math.gcd(tile.block_k, block)
    return replace(tile, block_n=64, block_k=step if step >= 16 else 16, stages=min(tile.stages, 4))


def for_unaligned_loads(tile: Tile, gpu: Gpu) -> Tile:
    """Unaligned values come one to a register, so far fewer fit."""
    return Tile(tile.block_ms[-1:], 64, gpu.unaligned_block_k, tile.warps, 2)
