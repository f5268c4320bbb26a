"""The sizes of the 128 x 4 layout in which block-scaled tensor cores read scales.

A matrix of scales [R, C] is padded to whole tiles of 128 rows by 4 columns. With A tiles across, scale (r, c) is byte

    (r // 128 * A + c // 4) * 512 + r % 32 * 16 + r // 32 % 4 * 4 + c % 4
"""

TILE_ROWS = 128
TILE_COLUMNS = 4


def padded_rows(rows: int) -> int:
    return (rows + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS


def padded_columns(columns: int) -> int:
    return (columns + TILE_COLUMNS - 1) // TILE_COLUMNS * TILE_COLUMNS


def swizzled_bytes(rows: int, columns: int) -> int:
    return padded_rows(rows) * padded_columns(columns)


def assembled_rows(rows: int, experts: int) -> int:
    """The most that `rows` can grow to when they are shared among experts and each share is padded."""
    return (rows + experts * (TILE_ROWS - 1)) // TILE_ROWS * TILE_ROWS
