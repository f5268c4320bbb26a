"""A linear layer on the GPU. It is a down GEMM whose experts are its groups, so nothing is sorted or combined.

few tokens    one streaming launch, after one that rounds x for w4a4
more          a launch that lays x out and lists its tiles, then the large-batch GEMM
"""

import torch

from nibblemoe.kernels.gpu.gemm import gemv
from nibblemoe.kernels.gpu.gemm.common import GemmSpec
from nibblemoe.kernels.gpu.gemm.dispatch import Gemm, gemm_launch, prepare_input
from nibblemoe.kernels.gpu.runtime.launch import Launch, aligned, launcher
from nibblemoe.kernels.layouts.records import padded
from nibblemoe.kernels.spec import LinearSpec, Packed
from nibblemoe.kernels.tuning import fp4 as tuning
from nibblemoe.kernels.tuning.device import Gpu
from nibblemoe.kernels.tuning.plans import GemvConfig, Tiled


def run_linear(layer: LinearSpec, x: torch.Tensor, packed: Packed) -> torch.Tensor:
    """[T, G, K] to [T, G, N], contiguous."""
    device, out = launcher(x.get_device()), x.new_empty((len(x), layer.groups, layer.rows))
    x, most = aligned(x), tuning.linear_tokens_at_once(layer)
    for first in range(0, len(x), most):
        rows, target = (x, out) if len(x) <= most else (x[first : first + most], out[first : first + most])
        plan = tuning.linear(layer, len(rows), device.gpu, x.dtype == torch.float16)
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
    first, given = prepare_input(gemm, x, packed, kernel, tiles, width, rounds=rounds)
    direct = groups == 1 and gemm.rows == layer.rows
    rows = out.view(tokens, -1) if direct else x.new_empty((groups * tokens, gemm.rows))
    result = out if direct else rows.view(groups, tokens, -1).transpose(0, 1)[..., : layer.rows]
    return [first, gemm_launch(gpu, gemm, packed, given, tiles, rows, kernel)], result
