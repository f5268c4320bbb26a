"""Tokens in the form that the large-batch kernels read: rows padded with zeros to a multiple of 64 columns, and
column 16 t + 2 j + b of each 64 at position 8 j + 2 t + b (see `layouts.records`).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_TOKENS = gl.constexpr(8)
_COLUMNS = gl.constexpr(1024)
_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [1, 32], [8, 1], [1, 0]))


def copy_pieces(tokens: int, width: int) -> int:
    return -(-tokens // _TOKENS.value) * -(-width // _COLUMNS.value)


@gluon.jit
def copy_tokens(
    x: gl.tensor, copy: gl.tensor, piece: gl.tensor, tokens: gl.tensor, x_stride: gl.tensor, hidden: gl.tensor
) -> None:
    width = (hidden + 63) // 64 * 64
    across = (width + _COLUMNS - 1) // _COLUMNS
    token = piece // across * _TOKENS + gl.arange(0, _TOKENS, gl.SliceLayout(1, _ROWS))[:, None]
    column = piece % across * _COLUMNS + gl.arange(0, _COLUMNS, gl.SliceLayout(0, _ROWS))[None, :]
    values = gl.load(x + token * x_stride + column, (token < tokens) & (column < hidden), 0.0)
    values = values.reshape(_TOKENS, _COLUMNS // 64, 4, 8, 2).permute(0, 1, 3, 2, 4).reshape(_TOKENS, _COLUMNS)
    gl.store(copy + (token * width + column), gl.convert_layout(values, _ROWS), (token < tokens) & (column < width))
