"""The tiles of the GEMM with 16-bit weights, from a sweep on an H100 with 8 to 128 experts of 768 to 14336 rows."""

from dataclasses import dataclass

LONGEST_BAND = 10  # tiles of one expert that run side by side. Their rows must stay in L2 while the weights pass.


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


def choose(rows: int, experts: int, k: int, arch: int) -> Tile:
    """`block_ms` does not depend on k, so a layer's two GEMMs share one list of tiles."""
    hopper = arch == 90  # the others get tiles that fit 99 KB of shared memory
    if rows <= 2 * experts:  # few programs, so each needs many loads in flight
        return Tile((16,), 64, 128, 4, 8 if hopper and k >= 2048 else 4)
    if rows <= 32 * experts:
        return Tile((16, 32, 64), 64, 128, 4, 3)
    if rows <= 96 * experts or not hopper:
        return Tile((32, 64, 128), 128, 64, 8, 3)
    return Tile((32, 64, 128), 256, 64, 8, 4)


def for_unaligned_loads(tile: Tile, arch: int) -> Tile:
    """Unaligned values come one to a register, so far fewer fit. For sm_120, ptxas spills at a `block_k` of 32."""
    return Tile(tile.block_ms[-1:], 64, 16 if arch >= 120 else 32, tile.warps, 2)
