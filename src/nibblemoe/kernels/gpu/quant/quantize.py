"""Matrices [B, R, K] to FP4. A dynamic global scale takes a launch of its own, which finds each matrix's largest."""

import torch
import triton
import triton.language as tl

from nibblemoe.formats.swizzle import swizzled_bytes
from nibblemoe.kernels.gpu.quant.rounding import code_words, dynamic_scale, magnitude_bits, quantize_blocks
from nibblemoe.kernels.gpu.quant.swizzle import swizzled_offset
from nibblemoe.kernels.gpu.runtime import pdl
from nibblemoe.kernels.gpu.runtime.launch import Launch, contiguous, run
from nibblemoe.kernels.tuning.device import Gpu

_PARTS = tl.constexpr(256)  # the most programs that search one matrix
_SEARCHED = tl.constexpr(16384)  # values that one of them loads at once
_QUANTIZED = tl.constexpr(2048)  # values of a rounding program


@triton.jit
def amax_kernel(x: tl.tensor, found: tl.tensor, blocks: tl.tensor, parts: tl.tensor, PDL: tl.constexpr) -> None:
    pdl.wait(PDL)
    size = blocks.to(tl.int64) * 16
    x += tl.program_id(0) // parts * size
    largest = tl.zeros([_SEARCHED // 8], tl.int32)
    for first in range(tl.program_id(0) % parts * (_SEARCHED // 16), blocks, parts * (_SEARCHED // 16)):
        index = tl.arange(0, _SEARCHED // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
        values = tl.load(x + tl.cast(first, tl.int64) * 16 + index, index // 16 < blocks - first, 0.0)
        largest = tl.maximum(largest, tl.max(magnitude_bits(values.to(tl.float32)), 1))
    tl.store(found + tl.program_id(0), tl.max(largest))


@triton.jit
def quantize_kernel(
    x: tl.tensor, found: tl.tensor, given: tl.tensor, codes: tl.tensor, scales: tl.tensor, factors: tl.tensor,
    constant: tl.tensor, given_stride: tl.tensor, parts: tl.tensor, rows: tl.tensor, programs: tl.tensor,
    K: tl.constexpr, BLOCK: tl.constexpr, SWIZZLED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`programs` serve a matrix, in the order of its scales, padding included. Its global scale comes from `found`,
    else from `given`, else it is `constant`.
    """
    C: tl.constexpr = K // BLOCK
    ACROSS: tl.constexpr = (C + 3) // 4 * 4 if SWIZZLED else C
    COUNT: tl.constexpr = _QUANTIZED // BLOCK
    matrix, start = (tl.program_id(0) // programs).to(tl.int64), tl.program_id(0) % programs * COUNT
    index, height = start + tl.arange(0, COUNT), (rows + 127) // 128 * 128 if SWIZZLED else rows
    row, column = index // ACROSS, index % ACROSS
    live = (row < rows) & (column < C)
    scale_bytes = tl.zeros([COUNT], tl.uint8)
    pdl.wait(PDL)
    if start < rows * ACROSS:
        block = (matrix * rows * C + (row * C + column))[:, None]
        values = tl.load(x + block * BLOCK + tl.arange(0, BLOCK)[None, :], live[:, None], 1.0).to(tl.float32)
        if found is not None:
            part = tl.arange(0, _PARTS)
            constant = dynamic_scale(tl.max(tl.load(found + matrix * parts + part, part < parts, 0)))
        elif given is not None:
            constant = tl.load(given + matrix * given_stride)
        if start == 0:
            tl.store(factors + matrix, constant)
        quotients, sizes, _, scale_bytes = quantize_blocks(values, constant)
        words = codes.to(tl.pointer_type(tl.int32)) + block * (BLOCK // 8) + tl.arange(0, BLOCK // 8)[None, :]
        tl.store(words, code_words(quotients, sizes), live[:, None])
    scales += matrix * height * ACROSS + (swizzled_offset(row, column, C) if SWIZZLED else index)
    tl.store(scales, tl.where(live, scale_bytes, 0), row < height)


def quantize(
    x: torch.Tensor, block: int, global_scale: torch.Tensor | float | None, swizzled: bool,
    codes: torch.Tensor, scales: torch.Tensor, factors: torch.Tensor,
) -> None:  # fmt: skip
    words = codes if codes.data_ptr() % 4 == 0 else torch.empty_like(codes)
    run(quantize_launches, contiguous(x), block, global_scale, swizzled, words, scales, factors)
    if words is not codes:
        codes.copy_(words)


def quantize_launches(
    gpu: Gpu, x: torch.Tensor, block: int, global_scale: torch.Tensor | float | None, swizzled: bool,
    codes: torch.Tensor, scales: torch.Tensor, factors: torch.Tensor,
) -> list[Launch]:  # fmt: skip
    """All contiguous, and x aligned and not empty. A `global_scale` of None is dynamic."""
    matrices, (rows, columns) = x.shape[:-2].numel(), x.shape[-2:]
    search, found, parts = [], None, min(_PARTS.value, -(-rows * columns // _SEARCHED.value))
    if global_scale is None:
        found = x.new_empty(matrices * parts, dtype=torch.int32)
        arguments = x, found, rows * columns // 16, parts
        search.append(Launch(amax_kernel, (matrices * parts, 1, 1), 8, arguments, ()))
    given = global_scale if isinstance(global_scale, torch.Tensor) else None
    count = swizzled_bytes(rows, columns // block) if swizzled else rows * columns // block
    programs = -(-count * block // _QUANTIZED.value)
    numbers = global_scale if isinstance(global_scale, float) else 1.0, int(given is not None and given.numel() > 1)
    rounding = Launch(
        quantize_kernel,
        (matrices * programs, 1, 1),
        4,
        (x, found, given, codes, scales, factors, *numbers, parts, rows, programs),
        (columns, block, swizzled),
        unaligned=("given", "codes", "scales"),
        last=True,
    )
    return [*search, rounding]
