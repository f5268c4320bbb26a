"""A linear layer on the GPU. It is a down GEMM whose experts are its groups, so nothing is sorted or combined.

few tokens    one streaming launch, after one that rounds x for w4a4
more          launches that list the tiles, and lay x out unless it is read in place; then the large-batch GEMM
thousands     where that is faster: dequantise, call cuBLAS, and apply the factors and the bias
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from nibblemoe.kernels.gpu.gemm import gemv
from nibblemoe.kernels.gpu.gemm.common import GemmSpec
from nibblemoe.kernels.gpu.gemm.dispatch import Gemm, Input, gemm_launch, prepare_input
from nibblemoe.kernels.gpu.quant import dequantize
from nibblemoe.kernels.gpu.runtime import pdl
from nibblemoe.kernels.gpu.runtime.launch import Launch, Launcher, aligned, contiguous, launcher
from nibblemoe.kernels.layouts.records import padded
from nibblemoe.kernels.spec import LinearSpec, Packed
from nibblemoe.kernels.tuning import linear as tuning
from nibblemoe.kernels.tuning.device import Gpu
from nibblemoe.kernels.tuning.plans import Expanded, GemvConfig, Tiled

_LISTED = tl.constexpr(128)  # tiles, by one program
_FINISHED = tl.constexpr(2048)  # columns, by one program


@triton.jit
def list_groups(tiles: tl.tensor, tokens: tl.tensor, width: tl.tensor, PDL: tl.constexpr) -> None:
    """The tiles of x [T, G, K] as it lies, in which a group's rows are G apart. The grid's second axis is G."""
    tile, group, count = tl.program_id(0) * _LISTED + tl.arange(0, _LISTED), tl.program_id(1), tl.cdiv(tokens, width)
    first = (tile * width * tl.num_programs(1) + group).to(tl.int64)
    entry = first << 32 | (group << 16 | tl.minimum(width, tokens - tile * width))
    pdl.wait(PDL)
    tl.store(tiles + group * count + tile, entry, tile < count)


@triton.jit
def finish_sums(
    out: tl.tensor, factors: tl.tensor, bias: tl.tensor, groups: tl.tensor, N: tl.constexpr, PDL: tl.constexpr
) -> None:
    """In place, on a grid of rows [T G] by blocks of N. The bias is in the order of `layouts.records`."""
    row, column = tl.program_id(0), tl.program_id(1) * _FINISHED + tl.arange(0, _FINISHED)
    out += row.to(tl.int64) * N + column
    pdl.wait(PDL)
    values = tl.load(out, column < N).to(tl.float32) * tl.load(factors + row % groups)
    if bias is not None:
        stored = (column & -32) + column % 4 * 8 + column // 4 % 8
        values += tl.load(bias + row % groups * ((N + 63) // 64 * 64) + stored, column < N)
    tl.store(out, values, column < N)


def expanded_launches(
    gpu: Gpu, layer: LinearSpec, packed: Packed, weights: torch.Tensor, out: torch.Tensor
) -> tuple[Launch, Launch]:
    """The one before cuBLAS and the one after it."""
    (expanding,) = dequantize.schedule(gpu, weights, layer.weights[0], packed, scaled=False)
    grid = len(out) * layer.groups, -(-layer.rows // _FINISHED.value), 1
    arguments = out, packed.factors, packed.bias, layer.groups
    return expanding, Launch(finish_sums, grid, 2, arguments, (layer.rows,), last=True)


def _run_expanded(device: Launcher, layer: LinearSpec, x: torch.Tensor, packed: Packed, out: torch.Tensor) -> None:
    weights = x.new_empty((layer.groups, layer.rows, layer.columns))
    before, after = expanded_launches(device.gpu, layer, packed, weights, out)
    device.run([before])
    torch.bmm(x.transpose(0, 1), weights.mT, out=out.transpose(0, 1))
    device.run([after])


def run_linear(layer: LinearSpec, x: torch.Tensor, packed: Packed) -> torch.Tensor:
    """[T, G, K] to [T, G, N], contiguous."""
    device, out = launcher(x.get_device()), x.new_empty((len(x), layer.groups, layer.rows))
    x, most = aligned(x), tuning.linear_tokens_at_once(layer)
    for first in range(0, len(x), most):
        rows, target = (x, out) if len(x) <= most else (x[first : first + most], out[first : first + most])
        plan = tuning.linear(layer, len(rows), device.gpu, x.dtype == torch.float16)
        if isinstance(plan, Expanded):
            _run_expanded(device, layer, rows, packed, target)
            continue
        listed, result = launches(device.gpu, layer, rows, packed, target, plan)
        device.run(listed)
        if result is not target:
            target.copy_(result)
    return out


def launches(
    gpu: Gpu, layer: LinearSpec, x: torch.Tensor, packed: Packed, out: torch.Tensor, plan: GemvConfig | Tiled
) -> tuple[list[Launch], torch.Tensor]:
    """The launches, and where they leave the result: in `out` if they can write its shape."""
    spec = GemmSpec(layer.geometry.format.block, layer.full_range, False, None)
    gemm = Gemm(spec, padded(layer.rows), layer.columns)
    (tokens, groups), rounds = x.shape[:2], layer.precision == "w4a4"
    if isinstance(plan, GemvConfig):
        listed, factors = [], None
        if rounds:
            first, given = prepare_input(gemm, x, packed, None, rounds=True)
            listed, factors, x = [first], given.weights, given.rows.unflatten(0, (groups, tokens)).transpose(0, 1)
        grid = gemm.rows // (16 * plan.m_tiles), -(-tokens // plan.width), groups
        arguments = x, *packed[:3], factors, out, tokens, layer.rows, x.stride(0) // 8, x.stride(1) // 8
        constants = gemm.rows, layer.columns, gemm.spec, plan
        listed.append(Launch(gemv.linear_gemv, grid, plan.split_k, arguments, constants, ("out",), last=True))
        return listed, out
    kernel, width = plan
    tiles = x.new_empty(groups * -(-tokens // width), dtype=torch.int64)
    natural = tuning.reads_in_place(kernel, layer.columns)
    if not rounds and (natural or groups > 1):  # the rows stay in the order of x and of the output
        listed = [
            Launch(list_groups, (-(-tokens // (width * _LISTED.value)), groups, 1), 4, (tiles, tokens, width), ())
        ]
        if natural:
            given = Input(contiguous(x))
        else:
            first, given = prepare_input(gemm, aligned(x.flatten(0, 1)), packed, kernel, rounds=False)
            listed.append(first)
        rows = out if gemm.rows == layer.rows else x.new_empty((tokens, groups, gemm.rows))
        gemm = gemm._replace(spec=replace(spec, natural=natural, row_step=groups))
        listed.append(gemm_launch(gpu, gemm, packed, given, tiles, rows, kernel))
        return listed, out if rows is out else rows[..., : layer.rows]
    first, given = prepare_input(gemm, x, packed, kernel, tiles, width, rounds=rounds)
    direct = groups == 1 and gemm.rows == layer.rows
    rows = out.view(tokens, -1) if direct else x.new_empty((groups * tokens, gemm.rows))
    result = out if direct else rows.view(groups, tokens, -1).transpose(0, 1)[..., : layer.rows]
    return [first, gemm_launch(gpu, gemm, packed, given, tiles, rows, kernel)], result
