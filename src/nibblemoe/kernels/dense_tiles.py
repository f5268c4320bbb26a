"""The tiles of the product with 16-bit weights."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tile:
    """A program multiplies up to `widths[-1]` rows of one expert by `columns` of its weight rows, `depth` at a time.

    It runs at the narrowest width that holds its rows, so an expert's last few rows cost little.
    """

    widths: tuple[int, ...]
    columns: int
    depth: int
    warps: int
    stages: int
    swap_below: int = 64
    tma: bool = False
    band: int = 8


def choose_rows(rows: int, experts: int, arch: int) -> int:
    return 16 if rows <= 8 * experts else 128


def choose(height: int, rows: int, experts: int, n: int, k: int, arch: int) -> Tile:
    if height == 16:
        return Tile((16,), 64, 128, 4, 4)
    return Tile((32, 64, 128), 256, 64, 8, 4) if arch == 90 else Tile((32, 128), 128, 64, 8, 3)
