"""The GEMV beside a bare read of its bytes, the linear layers and the stages beside bfloat16, and the quantiser."""

from collections.abc import Iterator
from functools import partial

import torch
import triton
import triton.language as tl

import nibblemoe as nm
from benchmarks.ops.harness import Row, against_compiled, normal
from nibblemoe import ops, reference
from nibblemoe.formats.swizzle import swizzled_bytes
from nibblemoe.measure.inputs import random_weights
from nibblemoe.measure.shapes import SHAPES

_EXPERTS, _N, _K = 64, 1024, 2048
_READ_WORDS = 2048


def rows() -> Iterator[Row]:
    for tokens in 1, 7:
        for rounded, target in (False, 1 / 1.5), (True, 1 / 2):
            name = f"grouped_fp4_gemv {'w4a4' if rounded else 'w4a16'} {tokens} x 8 of {_N} x {_K}"
            ours, twin = (partial(_gemv, each.grouped_fp4_gemv) for each in (ops, reference))
            yield Row(name, partial(_gemv_inputs, tokens, rounded), ours, _bare_read, twin, "a bare read", target)
    for tokens, precision in (4, "w4a16"), (4, "w4a4"), (64, "w4a16"), (2048, "w4a16"):
        yield _linear_row(tokens, 8, 1536, 8192, precision, 2.5 if (tokens, precision) == (4, "w4a16") else None)
    for tokens in 1, 64, 4096:
        yield _linear_row(tokens, 1, 4096, 4096, "w4a16", None)
    for count in 128, 2048, 32768:
        yield from (_stage_row(count, part) for part in ("gate_up", "down"))
    yield _stage_row(0, "gate_up")
    for count, columns, format, scale, swizzled in (
        (1, 7168, "nvfp4", "dynamic", False),
        (16, 7168, "nvfp4", "none", True),
        (16, 7168, "mxfp4", "none", False),
        (4096, 7168, "nvfp4", "dynamic", True),
        (4096, 7168, "nvfp4", 1e-3, False),
        (4096, 7168, "mxfp4", "none", False),
    ):
        keywords = {"format": format, "global_scale": scale, "swizzled": swizzled}
        yield against_compiled(
            f"quantize_fp4 {count} x {columns} {format} {scale}{' swizzled' * swizzled}",
            lambda shape=(count, columns): [normal(*shape)],
            *(partial(_quantize, each.quantize_fp4, **keywords) for each in (ops, reference)),
        )


def _quantize(function, x, **keywords):
    codes, scales, _ = function(x, **keywords)
    return codes, scales.view(torch.uint8)


def _gemv_inputs(tokens: int, rounded: bool):
    """No expert is named twice, so every pair reads its own bytes."""
    codes = torch.randint(256, (_EXPERTS, _N, _K // 2), dtype=torch.uint8, device="cuda")
    scales = torch.randint(0x60, 0x7F, (_EXPERTS, swizzled_bytes(_N, _K // 16)), dtype=torch.uint8, device="cuda")
    ids = torch.randperm(_EXPERTS, dtype=torch.int32, device="cuda")[: tokens * 8].view(tokens, 8)
    x, x_scales = ops.quantize_fp4(normal(tokens, _K), swizzled=True)[:2] if rounded else (normal(tokens, _K), None)
    return x, codes, scales, torch.rand(_EXPERTS, device="cuda"), ids, x_scales


def _gemv(function, x, codes, scales, alpha, ids, x_scales):
    return function(x, codes, scales, alpha, ids, x_scales=x_scales)


@triton.jit
def _read(words, out, COUNT: tl.constexpr):
    loaded = tl.load(words + tl.program_id(0) * COUNT + tl.arange(0, COUNT), eviction_policy="evict_first")
    tl.store(out + tl.program_id(0), tl.sum(loaded))


def _bare_read(x, codes, scales, alpha, ids, x_scales):
    """As many bytes as the pairs' codes and scales, in one run and with no ids to follow."""
    programs = ids.numel() * (codes[0].numel() + scales[0].numel()) // (4 * _READ_WORDS)
    out = ids.new_empty(programs)
    _read[programs,](codes.view(torch.int32), out, _READ_WORDS)
    return out


def _linear_row(tokens: int, groups: int, rows: int, columns: int, precision: str, target: float | None) -> Row:
    def inputs():
        dense = normal(groups, rows, columns) / columns**0.5
        weight = nm.Fp4Tensor(*ops.quantize_fp4(dense))
        return normal(tokens, groups, columns), dense, weight, nm.Fp4GroupedLinear(weight, precision=precision)

    return Row(
        f"linear {precision} {tokens} tokens, {groups} of {rows} x {columns}",
        inputs,
        lambda x, dense, weight, layer: layer(x),
        lambda x, dense, weight, layer: torch.bmm(x.transpose(0, 1), dense.mT),
        lambda x, dense, weight, layer: reference.fp4_grouped_linear(x, weight, precision=precision),
        "bfloat16 bmm",
        target,
    )


def _stage_row(count: int, part: str) -> Row:
    """One of qwen3-30b's GEMMs on `count` rows; with none, its dequantisation."""

    def inputs():
        weights = random_weights(SHAPES["qwen3-30b"], torch.device("cuda"))
        stacks = (weights.down,) if part == "down" else (weights.gate, weights.up)
        dense = torch.cat([reference.dequantize_fp4(stack) for stack in stacks], 1)
        owners = torch.randint(len(dense), (count,), device="cuda")
        offsets = ops.sort_by_expert(owners, len(dense)).offsets
        packed = getattr(nm.Fp4Experts(**weights.arguments()), f"packed_{part}")
        return normal(count, dense.shape[2]), packed, offsets, dense, offsets[1:].clone()

    if not count:
        return Row(
            f"dequantize_fp4 qwen3-30b {part}",
            inputs,
            lambda rows, packed, *_: ops.dequantize_fp4(packed),
            lambda rows, packed, offsets, dense, ends: torch.ones_like(dense),
            lambda rows, packed, offsets, dense, ends: dense,
            "a bare write",
            target=None,
            tolerance=0,
        )
    return Row(
        f"grouped_fp4_matmul qwen3-30b {part}, {count} rows",
        inputs,
        lambda rows, packed, offsets, *_: ops.grouped_fp4_matmul(rows, packed, offsets),
        lambda rows, packed, offsets, dense, ends: torch._grouped_mm(rows, dense.mT, ends),
        lambda rows, packed, offsets, dense, ends: reference.grouped_matmul(rows, dense, offsets),
        "bfloat16 _grouped_mm",
        target=None,
        check_baseline=True,
    )
