"""Routing, sorting, norms, the activation, RoPE and the 16-bit experts."""

from collections.abc import Iterator

import torch

from nibblemoe.formats.activation import Activation
from nibblemoe.kernels.gpu.elementwise import norm, rotary, swiglu
from nibblemoe.kernels.gpu.moe import permute, routing, unquantized
from nibblemoe.kernels.gpu.runtime.launch import Launch
from nibblemoe.kernels.spec import Unpacked, UnpackedSpec
from nibblemoe.kernels.tuning.device import Gpu


def launches(gpu: Gpu, everything: bool) -> Iterator[Launch]:
    yield from _routers(gpu, everything)
    yield from _rows(gpu, 2048, torch.bfloat16)
    yield from _ropes(gpu, 128, 128, torch.bfloat16, interleaved=False)
    yield from _experts(gpu, 1, 2048, 768, torch.float16)
    yield from _converted_experts(gpu, 1, torch.uint8, 128, gated=True)
    if everything:
        for hidden, dtype in (128, torch.float16), (7168, torch.bfloat16), (1001, torch.float32), (20000, torch.half):
            yield from _rows(gpu, hidden, dtype)
        yield from _ropes(gpu, 512, 64, torch.bfloat16, interleaved=True)
        yield from _ropes(gpu, 81, 30, torch.float16, interleaved=False)
        for tokens in 1, 256, 1024, 4096:
            yield from _experts(gpu, tokens, 2048, 768, torch.bfloat16)
            yield from _experts(gpu, tokens, 2888, 1000, torch.float16)
            yield from _experts(gpu, tokens, 333, 77, torch.bfloat16)
            for stored, block in (torch.uint8, 128), (torch.uint8, 32), (torch.uint8, 24), (torch.float32, 0):
                yield from _converted_experts(gpu, tokens, stored, block, gated=block != 32)


def _meta(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _routers(gpu: Gpu, everything: bool) -> Iterator[Launch]:
    out = _meta(4, 8, dtype=torch.int32), _meta(4, 8)
    yield from routing.schedule(gpu, _meta(4, 256), _meta(256), None, *out, "sigmoid", True, 8, 4, 2.5)
    if everything:
        yield from routing.schedule(gpu, _meta(4, 128), None, None, *out, "softmax", False, 1, 1, 1.0)
        padding = _meta(4, dtype=torch.uint8)
        yield from routing.schedule(gpu, _meta(4, 128), None, None, *out, "softmax", True, 1, 1, 1.0, padding)
        yield from routing.schedule(gpu, _meta(4, 384), _meta(384), None, *out, "sqrt_softplus", True, 1, 1, 1.0)
        most = _meta(4, 64, dtype=torch.int32), _meta(4, 64)
        yield from routing.schedule(gpu, _meta(4, 4096), _meta(4096), None, *most, "sigmoid", True, 1, 1, 1.0)
        yield from routing.schedule(gpu, _meta(4, 4096), None, out[0], *out, "sqrt_softplus", True, 1, 1, 1.0)


def _rows(gpu: Gpu, hidden: int, dtype: torch.dtype) -> Iterator[Launch]:
    x, weight = _meta(4, hidden, dtype=dtype), _meta(hidden, dtype=dtype)
    yield from norm.schedule(gpu, x, None, x, None, weight, 1e-6)
    yield from norm.schedule(gpu, x, x, x, x, weight, 1e-6)
    yield from swiglu.schedule(gpu, _meta(4, 2 * hidden, dtype=dtype), x, 10.0)
    yield from permute.schedule_expand(gpu, x, _meta(4, dtype=torch.int32), 6, x)


def _ropes(gpu: Gpu, size: int, width: int, dtype: torch.dtype, interleaved: bool) -> Iterator[Launch]:
    q, k = _meta(4, 32, size, dtype=dtype), _meta(4, 4, size, dtype=dtype)
    rest = _meta(4, dtype=torch.int64), _meta(64, width), interleaved, interleaved, False
    yield from rotary.schedule(gpu, q, k, q, k, *rest)
    yield from rotary.schedule(gpu, q, None, torch.empty_like(q), None, *rest)


def _experts(gpu: Gpu, tokens: int, hidden: int, inner: int, dtype: torch.dtype) -> Iterator[Launch]:
    x, ids = _meta(tokens, hidden, dtype=dtype), _meta(tokens, 8, dtype=torch.int32)
    stacks = (Unpacked(_meta(128, *shape, dtype=dtype)) for shape in ((2 * inner, hidden), (hidden, inner)))
    layer = UnpackedSpec(Activation("silu", None, None))
    yield from unquantized.schedule_experts(gpu, x, ids, _meta(tokens, 8), *stacks, layer, x)


def _converted_experts(gpu: Gpu, tokens: int, stored: torch.dtype, block: int, gated: bool) -> Iterator[Launch]:
    def stack(rows: int, columns: int) -> Unpacked:
        scales = _meta(128, rows, -(-columns // block)) if block else None
        return Unpacked(_meta(128, rows, columns, dtype=stored), scales, None if gated else _meta(128, rows))

    x, ids = _meta(tokens, 2048, dtype=torch.bfloat16 if gated else torch.half), _meta(tokens, 8, dtype=torch.int32)
    layer = UnpackedSpec(Activation("silu" if gated else "relu2", None, None), not gated, False, block, block)
    stacks = stack(768 * (1 + gated), 2048), stack(2048, 768)
    yield from unquantized.schedule_experts(gpu, x, ids, _meta(tokens, 8), *stacks, layer, x)
