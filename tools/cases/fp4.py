"""w4a4, the linear layers and the single FP4 ops."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import torch

from nibblemoe.formats.activation import Activation
from nibblemoe.formats.swizzle import assembled_rows, swizzled_bytes
from nibblemoe.kernels.gpu.gemm import grouped, linear, swizzled_gemv
from nibblemoe.kernels.gpu.moe.experts import possible_launches
from nibblemoe.kernels.gpu.quant import dequantize, quantize, swizzle
from nibblemoe.kernels.gpu.runtime.launch import Launch
from nibblemoe.kernels.spec import LayerSpec, LinearSpec, WeightSpec
from nibblemoe.kernels.tuning import linear as linear_rules
from nibblemoe.kernels.tuning.device import Gpu
from nibblemoe.kernels.tuning.plans import Expanded
from tools.tiles import linear_gemvs, packed_on_meta

_SILU = Activation.checked("silu", None, None, gated=True)


def _meta(*shape: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def launches(gpu: Gpu, everything: bool) -> Iterator[Launch]:
    """The short list leaves out GEMMs that the fused layer's own cases compile."""
    for block_scaled in {False, gpu.block_scaled_mma}:
        for launch in (*layer_launches(gpu, everything, block_scaled), *_linear(gpu, everything, block_scaled)):
            if everything or launch.kernel.__name__ not in (
                "sort_pairs",
                "combine",
                "sorted_gemv",
                "mma_gemm",
                "wgmma_gemm",
            ):
                yield launch
    yield from _single_ops(gpu, everything)
    yield from _stages(gpu, everything)


def layer_launches(gpu: Gpu, everything: bool, block_scaled: bool) -> Iterator[Launch]:
    plain = LayerSpec("nvfp4", 256, 2048, 512, True, _SILU, precision="w4a4", block_scaled=block_scaled)
    ragged = replace(plain, format="mxfp4", hidden=7200, inner=736, weight_on_input=True)
    ungated = replace(plain, gated=False, activation=Activation.checked("relu2", None, None, gated=False))
    for layer in (plain, ragged, ungated) if everything else (plain,):
        up, down = (packed_on_meta(side, layer is ragged, block_scaled) for side in (layer.up, layer.down))
        dtypes = torch.float16 if layer is ragged else torch.bfloat16, torch.int32, torch.float32
        yield from possible_launches(layer, up, down, 1 << 20, 8, dtypes, gpu)


def _linear(gpu: Gpu, everything: bool, block_scaled: bool) -> Iterator[Launch]:
    plain = LinearSpec("nvfp4", 8, 1536, 8192, True, "w4a4" if block_scaled else "w4a16", block_scaled=block_scaled)
    ragged = LinearSpec("mxfp4", 1, 100, 2080, False, "w4a4", block_scaled=block_scaled)
    cases = [(plain, torch.bfloat16), (ragged, torch.float16)]
    cases += [
        (replace(ragged, precision=plain.precision, full_range=full_range), torch.float16)
        for full_range in (False, True)
    ]
    for layer, dtype in cases if everything else cases[:1]:
        chosen = [linear_rules.linear(layer, tokens, gpu, dtype == torch.float16) for tokens in (4, 100, 500, 100_000)]
        x, out = (_meta(4, layer.groups, size, dtype=dtype) for size in (layer.columns, layer.rows))
        packed = packed_on_meta(layer.geometry, layer is not plain, block_scaled)
        for each in chosen + (linear_gemvs() if everything and not block_scaled else []):
            if isinstance(each, Expanded):
                weights = _meta(layer.groups, layer.rows, layer.columns, dtype=dtype)
                yield from linear.expanded_launches(gpu, layer, packed, weights, out)
            else:
                yield from linear.launches(gpu, layer, x, packed, out, each)[0]


def _single_ops(gpu: Gpu, everything: bool) -> Iterator[Launch]:
    factors, ids = _meta(8, dtype=torch.float32), _meta(4, 8, dtype=torch.int32)
    for columns, dtype in [(2048, torch.bfloat16), (96, torch.float16), (560, torch.bfloat16)][
        : 3 if everything else 1
    ]:
        x, plain, size = _meta(4, columns, dtype=dtype), _meta(4, columns // 16), swizzled_bytes(128, columns // 16)
        modes = [(16, None), (16, factors), (16, 1.0), (32, 1.0)] if everything else [(16, None)]
        for (block, scale), swizzled in product(modes, (True, False)[: 1 + everything]):
            yield from quantize.quantize_launches(gpu, x, block, scale, swizzled, plain, plain, factors)
        for inverse in False, True:
            yield from swizzle.swizzle_launches(gpu, plain, _meta(size), inverse)
        yield from swizzle.assemble_launches(gpu, plain, ids[0], _meta(assembled_rows(4, 7), 4), ids[0])
        codes, scales = _meta(8, 128, columns // 8, dtype=torch.int32), _meta(8, size // 4, dtype=torch.int32)
        for rows, chosen in product([(x, None), (codes[0], scales[0])], (ids, None)[: 1 + everything]):
            yield from swizzled_gemv.gemv_launches(
                gpu, *rows, codes, scales, 1.0 if chosen is None else factors, chosen, x
            )


def _stages(gpu: Gpu, everything: bool) -> Iterator[Launch]:
    gate_up = WeightSpec("nvfp4", 768, 2048, True, True, False, False, False, False)
    down = replace(gate_up, format="mxfp4", gated=False, feeds_gemm=False)
    ragged = replace(gate_up, format="mxfp4", rows=736, columns=2080, full_range=True)
    cases = [
        (gate_up, torch.bfloat16),
        (down, torch.bfloat16),
        (replace(down, rows=100), torch.half),
        (ragged, torch.half),
    ]
    for spec, dtype in cases if everything else cases[:1]:
        packed = packed_on_meta(spec.as_layer(64).up, spec is not gate_up)
        for count in (8, 500, 2000, 50_000) if everything else (2000,):
            rows, out = (_meta(count, size, dtype=dtype) for size in (spec.columns, spec.matrices * spec.rows))
            yield from grouped.schedule(gpu, rows, spec, packed, _meta(65, dtype=torch.int32), 0, out)
        yield from dequantize.schedule(gpu, out, spec, packed)
        if everything:
            most = packed_on_meta(spec.as_layer(4096).up, False), _meta(4097, dtype=torch.int32)
            yield grouped.schedule(gpu, rows, spec, *most, 0, out)[0]
        if gpu.block_scaled_mma:
            packed = packed_on_meta(spec.as_layer(64).up, False, block_scaled=True)
            yield from dequantize.schedule(gpu, out, replace(spec, block_scaled=True, full_range=False), packed)
