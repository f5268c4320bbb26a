"""What every product kernel shares: decoding a tile of weights, and turning sums into outputs.

See `kernels.records` for the layout. Weights are the tensor cores' A operand and pairs are the N dimension, so a
lone token wastes 7 of 8 columns and not 15 of 16 rows.
"""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibblemoe.formats.activation import Activation
from nibblemoe.kernels.gpu.elementwise.activation import activate, gated
from nibblemoe.kernels.layouts import records

CODE_WORDS = gl.constexpr(records.CODE_WORDS)


@dataclass(frozen=True)
class Product:
    """The compile-time description of one product."""

    block: int
    wide: bool
    gated: bool
    activation: Activation | None  # None for the down product
    spare_shifts: bool = False  # multiply in their place, by numbers that ptxas cannot turn back into shifts

    @property
    def record(self) -> int:
        return records.record_words(self.block)

    @property
    def lanes_per_scale(self) -> int:
        return self.block // 16

    @property
    def long_epilogue(self) -> bool:
        """Whether the activation needs more than one cheap transcendental for every two sums."""
        name = None if self.activation is None else self.activation.name
        return name == "gelu" or not (self.gated or name in (None, "relu2"))

    @property
    def matrices(self) -> int:
        return 2 if self.gated else 1


@gluon.jit
def mma(weights: gl.tensor, x: gl.tensor, sums: gl.tensor) -> gl.tensor:
    """sums + weights @ x by mma.sync. Wide weights need bfloat16, so they take float16 x as two exact parts."""
    if weights.dtype != x.dtype:
        high = x.to(gl.float32).to(gl.bfloat16)
        sums = gl.nvidia.ampere.mma_v2(weights, (x.to(gl.float32) - high.to(gl.float32)).to(gl.bfloat16), sums)
        return gl.nvidia.ampere.mma_v2(weights, high, sums)
    else:
        return gl.nvidia.ampere.mma_v2(weights, x, sums)


@gluon.jit
def load_factors(factors: gl.tensor, expert: gl.tensor, P: gl.constexpr) -> gl.tuple:
    """The factors of a tile's first and second eight rows."""
    first = gl.load(factors + expert * P.matrices)
    return first, gl.load(factors + expert * 2 + 1) if P.gated else first


@gluon.jit
def finish(
    sums: gl.tensor, factors: gl.tuple, input_weights: gl.tensor, bias: gl.tensor, first_row: gl.tensor, P: gl.constexpr
) -> gl.tensor:
    """Sums [stored rows, pairs] to outputs, half as many rows if gated. Weights [pairs] and bias may be None."""
    R: gl.constexpr = sums.shape[0]
    PAIRS: gl.constexpr = sums.shape[1]
    row = gl.arange(0, R, gl.SliceLayout(1, sums.type.layout))
    sums *= gl.where(row & 8 == 0, factors[0], factors[1])[:, None]
    if input_weights is not None:
        sums *= input_weights[None, :]
    if bias is not None:
        sums += gl.load(bias + first_row + row)[:, None]
    if P.gated:
        gate, up = gl.split(sums.reshape(R // 16, 2, 8, PAIRS).permute(0, 2, 3, 1))
        return gated(gate, up, gl.constexpr(P.activation)).reshape(R // 2, PAIRS)
    elif P.activation is not None:
        return activate(sums, gl.constexpr(P.activation))
    else:
        return sums
