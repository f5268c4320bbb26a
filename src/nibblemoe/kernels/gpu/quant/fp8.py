"""w4a8: activations quantised to FP8, in the order of columns that `gemm.dequant_fp8` gives the weights."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibblemoe.kernels.gpu.runtime import pdl

WARPS = 4  # one row each
_COLUMNS = gl.constexpr(1024)
_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [1, 32], [WARPS, 1], [1, 0]))
_BYTE_ROWS = gl.constexpr(gl.BlockedLayout([1, 16], [1, 32], [WARPS, 1], [1, 0]))

# Weights dequantise to 16 times their 16-bit value, which brings the largest to 360 of E4M3's 448.
GAIN = gl.constexpr(16.0)


@gluon.jit
def quantize_rows(
    x: gl.tensor, pair_to_row: gl.tensor, input_weights: gl.tensor, out: gl.tensor, scales: gl.tensor,
    count: gl.tensor, top_k: gl.tensor, x_stride_8: gl.tensor, columns_16: gl.tensor,
    SORTED: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """Round each row, scaled by the power of two that puts its largest value in [128, 256).

    The rows are tokens, or if SORTED an up GEMM's outputs, with `top_k` 1. `scales` gets, for each row, what
    the accumulators of its row must be multiplied by.
    """
    pdl.wait(PDL)
    columns = columns_16 * 16
    width = (columns + 63) // 64 * 64
    index = gl.program_id(0) * 4 + gl.arange(0, 4, gl.SliceLayout(1, _ROWS))[:, None]
    slot = gl.arange(0, 256, gl.SliceLayout(0, _ROWS))[None, :]
    row = gl.load(pair_to_row + index, index < count, -1) if SORTED else gl.where(index < count, index, -1)
    column = gl.arange(0, _COLUMNS, gl.SliceLayout(0, _ROWS))[None, :]
    x += row.to(gl.int64) * x_stride_8 * 8 + column
    largest = gl.zeros([4, _COLUMNS], gl.float32, _ROWS)
    for first in range(0, columns, _COLUMNS):
        values = gl.load(x + first, (row >= 0) & (column < columns - first), 0.0)
        largest = gl.maximum(largest, gl.abs(values.to(gl.float32)))
    exponent = gl.maximum(gl.max(largest, 1).to(gl.int32, bitcast=True) >> 23, 16)[:, None] - 7
    inverse = (254 - exponent << 23).to(gl.float32, bitcast=True)

    sorted_row = gl.load(pair_to_row + index * top_k + slot, (index < count) & (slot < top_k), -1)
    scale = (exponent << 23).to(gl.float32, bitcast=True) * (1 / GAIN)
    weight = 1.0 if input_weights is None else gl.load(input_weights + sorted_row, sorted_row >= 0)
    gl.store(scales + sorted_row, scale * weight, sorted_row >= 0)

    out_row = gl.convert_layout(row.reshape(4), gl.SliceLayout(1, _BYTE_ROWS))[:, None]
    position = gl.arange(0, _COLUMNS, gl.SliceLayout(0, _BYTE_ROWS))[None, :]
    for first in range(0, columns, _COLUMNS):
        values = gl.load(x + first, (row >= 0) & (column < columns - first), 0.0)
        rounded = (values.to(gl.float32) * inverse).to(gl.float8e4nv)
        if SORTED:  # from the 16-bit positions 16 r + 8 i + 2 t + b
            ordered = rounded.reshape(4, _COLUMNS // 64, 4, 2, 4, 2).permute(0, 1, 2, 4, 5, 3)
        else:
            ordered = rounded.reshape(4, _COLUMNS // 64, 4, 4, 2, 2).permute(0, 1, 3, 2, 5, 4)
        ordered = gl.convert_layout(ordered.reshape(4, _COLUMNS), _BYTE_ROWS)
        gl.store(out + (out_row * width + first + position), ordered, (out_row >= 0) & (position < width - first))
