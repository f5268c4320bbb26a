"""The kernels of a fused decoding step, at the sizes of published models."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from nibblemoe.formats.activation import Curve
from nibblemoe.kernels.block import DeltaHeads, Dense, Draw, Fp4Dense, Heads, Input, Norm
from nibblemoe.kernels.gpu.decode import (
    attention,
    choice,
    deltanet,
    deltanet_prompt,
    fp4_gemv,
    gemv,
    linear,
    prompt,
    rows,
)
from nibblemoe.kernels.gpu.runtime.launch import Launch
from nibblemoe.kernels.spec import LinearSpec
from nibblemoe.kernels.tuning.device import Gpu
from tools.tiles import packed_on_meta

_QWEN3 = Heads(32, 4, 128, 128, 0.09, norm="head", eps=1e-6)
_OTHERS = [
    Heads(64, 8, 64, 64, 0.125, window=128),
    Heads(16, 2, 256, 64, 0.06, norm="head", eps=1e-6, offset=1.0, gated=True),
    replace(_QWEN3, heads=48, kv_heads=8, rotary=64, norm="all"),
    replace(_QWEN3, heads=96, size=96, rotary=48, norm=""),
]


def _meta(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def launches(gpu: Gpu, everything: bool) -> Iterator[Launch]:
    yield from _gemvs(gpu, 1, 2048, (4096, 512), None)
    yield from _fp4_gemvs(gpu, 1, 2048, (4096, 512), biased=False)
    yield from _attention(gpu, _QWEN3, 1)
    if not everything:
        return
    for tokens in 1, 8, 16:
        yield from _gemvs(gpu, tokens, 5120, (160,), None, torch.float32)
        for columns, counts in (
            (2048, (8192, 4096, 32, 32)),
            (2880, (4096,)),
            (4096, (2048,)),
            (5120, (12288,)),
            (12288, (5120,)),
            (64, (9,)),
        ):
            for block in None, (1, columns), (128, 128):
                yield from _gemvs(gpu, tokens, columns, counts, block)
        for heads in _OTHERS:
            yield from _attention(gpu, heads, tokens)
    yield from _fp4_gemvs(gpu, 12, 2880, (4096, 512, 100, 32), biased=True)
    yield from _delta_net(DeltaHeads(16, 32, 128, 128, 4, 1e-6))
    x, ids, progress = _meta(4, 2880), _meta(4, dtype=torch.int64), _meta(4, 4, dtype=torch.int32)
    frequencies = _meta(32, dtype=torch.float32)
    for place in (ids, None), (None, progress):
        yield rows.embed(x, frequencies, 1.0, 1.0, ids, *place, x, frequencies)
    yield rows.finish(Input(x, x, x, x, 0.5, Norm(x, 1e-6, 1.0)), x, x)
    yield rows.finish(Input(x, x, activation=Curve("erf")), None, x)
    yield linear.expand(Dense(_meta(4, 2880, dtype=torch.uint8), frequencies, None, (128, 128)), 0, x)
    scores = _meta(4, 248320, dtype=torch.float32)
    for noise, draw in (None, Draw()), (scores, Draw()), (scores, Draw(top_k=20)):
        yield choice.choose(scores, noise, draw, ids, 0, ids, ids, ids[None], 1, ids)


def _gemvs(
    gpu: Gpu, tokens: int, columns: int, counts: tuple[int, ...], block: tuple[int, int] | None,
    dtype: torch.dtype = torch.bfloat16,
) -> Iterator[Launch]:  # fmt: skip
    x, scales = _meta(tokens, columns), _meta(1, dtype=torch.float32)
    codes = [_meta(count, columns, dtype=torch.uint8 if block else dtype) for count in counts]
    layers = [(Dense(each, scales, None, block) if block else Dense(each), x) for each in codes]
    given = Input(x, x, x, x, norm=Norm(x, 1e-6)) if columns < 8192 else Input(x, x, activation=Curve("sigmoid"))
    given = given if tokens == 1 else Input(x)
    yield gemv.multiply(gpu, given, x, x if given.norm else None, layers)


def _fp4_gemvs(gpu: Gpu, tokens: int, columns: int, counts: tuple[int, ...], biased: bool) -> Iterator[Launch]:
    specs, x = [LinearSpec("nvfp4", 1, count, columns, False) for count in counts], _meta(tokens, columns)
    layers = [(Fp4Dense(spec, packed_on_meta(spec.geometry, biased)), _meta(tokens, spec.rows)) for spec in specs]
    yield fp4_gemv.multiply(gpu, x, layers)


def _attention(gpu: Gpu, heads: Heads, batch: int) -> Iterator[Launch]:
    x, progress = _meta(batch, 1), _meta(batch, 4, dtype=torch.int32)
    weights = *[x if heads.norm else None] * 2, x if heads.window else None
    given = gpu, heads, (x, x, x), weights, _meta(1, dtype=torch.float32)
    yield from attention.step(*given, _meta(4, dtype=torch.int64), progress, x)
    yield from prompt.prompt(*given, _meta(4, dtype=torch.int64), progress, x)


def _delta_net(heads: DeltaHeads) -> Iterator[Launch]:
    x = _meta(1, 1)
    yield deltanet.step(heads, (x,) * 4, (x,) * 4, _meta(4, dtype=torch.int64), _meta(1, 4, dtype=torch.int32), x)
    states, progress = _meta(1, dtype=torch.float32), _meta(1, 4, dtype=torch.int32)
    yield from deltanet_prompt.prompt(heads, (x,) * 3, (x,) * 3, x, states, 0, progress, x)
