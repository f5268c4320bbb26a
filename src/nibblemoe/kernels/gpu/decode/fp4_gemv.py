"""Up to four FP4 matrices times the same few rows, in one launch of the experts' GEMV."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibblemoe.kernels.block import Fp4Dense
from nibblemoe.kernels.gpu.gemm import gemv
from nibblemoe.kernels.gpu.gemm.common import GemmSpec, epilogue
from nibblemoe.kernels.gpu.runtime import pdl
from nibblemoe.kernels.gpu.runtime.launch import Launch
from nibblemoe.kernels.layouts.records import padded
from nibblemoe.kernels.tuning import decode as tuning
from nibblemoe.kernels.tuning.device import Gpu

MOST_MATRICES = 4


@gluon.jit
def _either(later: gl.tensor, new: gl.tensor, old: gl.tensor) -> gl.tensor:
    return gl.where(later, new, old)


@gluon.jit
def projections_gemv(
    x: gl.tensor,
    weights0: gl.tensor, factor0: gl.tensor, bias0: gl.tensor, out0: gl.tensor, rows0: gl.tensor,
    weights1: gl.tensor, factor1: gl.tensor, bias1: gl.tensor, out1: gl.tensor, rows1: gl.tensor,
    weights2: gl.tensor, factor2: gl.tensor, bias2: gl.tensor, out2: gl.tensor, rows2: gl.tensor,
    weights3: gl.tensor, factor3: gl.tensor, bias3: gl.tensor, out3: gl.tensor, rows3: gl.tensor,
    tokens: gl.tensor, FIRSTS: gl.constexpr, K: gl.constexpr, SPEC: gl.constexpr, CFG: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """The grid covers the matrices' padded rows end to end. FIRSTS says where each but the first begins."""
    matrices = (
        (weights1, factor1, bias1, out1, rows1), (weights2, factor2, bias2, out2, rows2),
        (weights3, factor3, bias3, out3, rows3),
    )  # fmt: skip
    own = gl.program_id(0) * (16 * CFG.m_tiles)
    weights, factors, bias, out, rows, first = weights0, factor0, bias0, out0, rows0, own * 0
    for index in gl.static_range(len(FIRSTS)):
        later = own >= FIRSTS[index]
        weights, factors = _either(later, matrices[index][0], weights), _either(later, matrices[index][1], factors)
        out, rows = _either(later, matrices[index][3], out), _either(later, matrices[index][4], rows)
        first = gl.where(later, FIRSTS[index], first)
        if bias0 is not None:
            bias = _either(later, matrices[index][2], bias)
    # With 32 rows an expert, a negative id steps back over the groups of the earlier matrices.
    warp = gemv.warps()
    prefetched = gemv.prefetch_weights(gl.multiple_of(weights, 16), warp * 0 - first // 32, warp >= 0, 32, K, SPEC, CFG)
    factor = gl.load(factors)
    pdl.wait(PDL)
    _, _, lane = gemv.axes(gl.num_warps(), 64, CFG.width, gemv.x_layout(gl.num_warps()))
    acc = gemv.reduce_split_k(gemv.mainloop(prefetched, x + lane * K, lane < tokens, K, SPEC, CFG))
    values = epilogue(acc, (factor, factor), None, bias, own - first, SPEC)
    column, token = gemv.outputs(values, SPEC)
    gl.store(out + token * rows + (column - first), values, (token < tokens) & (column - first < rows))


def kind(layer: Fp4Dense, out: torch.Tensor) -> Hashable:
    """Equal for those that can share a launch."""
    return layer.spec.format, layer.spec.full_range, layer.packed.bias is None, out.dtype


def multiply(gpu: Gpu, x: torch.Tensor, layers: Sequence[tuple[Fp4Dense, torch.Tensor]]) -> Launch:
    *firsts, rows = accumulate(padded(layer.spec.rows) for layer, _ in layers)
    whole = replace(layers[0][0].spec, rows=rows)
    config, spec = (
        tuning.projections(whole, len(x), gpu),
        GemmSpec(whole.geometry.format.block, whole.full_range, False, None),
    )
    tensors = [each for layer, out in layers for each in (*layer.packed[:3], out, out.shape[1])]
    arguments = x, *tensors, *[None] * 5 * (MOST_MATRICES - len(layers)), len(x)
    grid, constants = (rows // (16 * config.m_tiles), 1, 1), (tuple(firsts), x.shape[1], spec, config)
    return Launch(projections_gemv, grid, config.split_k, arguments, constants, last=True)
