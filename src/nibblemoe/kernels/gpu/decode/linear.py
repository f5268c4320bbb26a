"""One linear layer in FP8 or wider, alone: a GEMV for few tokens, and else cuBLAS on weights expanded meanwhile."""

import torch
import triton
import triton.language as tl
from torch.nn import functional

from nibblemoe.kernels.block import Dense, Input
from nibblemoe.kernels.gpu.decode import gemv
from nibblemoe.kernels.gpu.gemm.unquantized import from_fp8
from nibblemoe.kernels.gpu.runtime import pdl
from nibblemoe.kernels.gpu.runtime.launch import Launch, contiguous, launcher
from nibblemoe.kernels.tuning.decode import MOST_TOKENS

_BLOCK = tl.constexpr(4096)
_MOST_EXPANDED = 1 << 26  # weights at once


@triton.jit
def expand_fp8(
    codes: tl.tensor, scales: tl.tensor, out: tl.tensor, first: tl.tensor, rows: tl.tensor,
    K: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`out` gets `rows` rows from the `first`."""
    at = tl.program_id(0) * _BLOCK + 8 * tl.arange(0, _BLOCK // 8)[:, None]
    block = (first + at // K) // BLOCK_ROWS * ((K + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS) + at % K // BLOCK_COLUMNS
    live, place = at < rows * K, at + tl.arange(0, 8)[None, :]
    pdl.wait(PDL)
    values = from_fp8(tl.load(codes + first.to(tl.int64) * K + place, live, 0)) * tl.load(scales + block, live, 0.0)
    tl.store(out + place, values, live)


def expand(layer: Dense, first: int, out: torch.Tensor) -> Launch:
    arguments, constants = (layer.weights, layer.scales, out, first, len(out)), (out.shape[1], *layer.block)
    return Launch(expand_fp8, (-(-out.numel() // _BLOCK.value), 1, 1), 4, arguments, constants, ("scales",), last=True)


def linear(x: torch.Tensor, layer: Dense) -> torch.Tensor:
    device, (count, columns) = launcher(x.get_device()), layer.weights.shape
    rows = contiguous(x).view(-1, columns)
    if 0 < len(rows) <= MOST_TOKENS:
        out = x.new_empty((*x.shape[:-1], count))
        device.run([gemv.multiply(device.gpu, Input(rows), None, None, [(layer, out)])])
        return out
    parts, step = [], max(_MOST_EXPANDED // columns // 64, 1) * 64
    for first in range(0, count, step):
        weights = x.new_empty((min(step, count - first), columns))
        device.run([expand(layer, first, weights)])
        parts.append(
            functional.linear(x, weights, None if layer.bias is None else layer.bias[first : first + step].to(x.dtype))
        )
    return torch.cat(parts, -1) if parts[1:] else parts[0]
