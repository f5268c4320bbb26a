"""Every tile that the rules in `nibblemoe.kernels.tuning.fp4` give, found by asking them about many layers and GPUs."""

from collections.abc import Iterator
from dataclasses import astuple
from itertools import cycle, product

import torch

from nibblemoe.formats.activation import Activation
from nibblemoe.kernels.layouts.block_scaled import BlockScaledLayout
from nibblemoe.kernels.layouts.records import RecordLayout
from nibblemoe.kernels.spec import MAX_TOP_K, Geometry, LayerSpec, LinearSpec, Packed
from nibblemoe.kernels.tuning import fp4 as rules
from nibblemoe.kernels.tuning import linear, plans
from nibblemoe.kernels.tuning.device import GPUS

_SIZES = 64, 512, 1024, 1088, 1536, 2048, 2112, 2880, 4096, 4160, 7168, 8256, 14336, 14400
_TOKENS = 1, 2, 4, 8, 16, 32, 64, 128, 256, 1024


def _small_batch_plans() -> Iterator[plans.Direct | plans.Gemv]:
    for hidden, inner, gated in product(_SIZES, _SIZES, (True, False)):
        activation = Activation.checked("silu", None, None, gated=gated)
        for experts, top_k in (1, 1), (8, 2), (128, 8):
            layer = LayerSpec("nvfp4", experts, hidden, inner, gated, activation)
            for tokens, gpu in product(_TOKENS, GPUS.values()):
                yield rules.direct(layer, tokens, top_k, gpu)
                yield rules.gemv(layer, tokens, top_k, gpu)


def covering_plans() -> list[plans.Plan]:
    """Few plans that hold each tile of each GEMM. They fit a gated layer whose padded H is a multiple of 128."""
    families: dict[tuple[type, int], tuple[set, set]] = {}
    for found in _small_batch_plans():
        ups, downs = families.setdefault((type(found), found.up.width), (set(), set()))
        ups.add(found.up)
        downs.add(found.down)
    listed = [rules.NARROW_WGMMA, rules.SMALL_WGMMA, rules.LARGE_WGMMA, rules.FP8_WGMMA, rules.WIDE_FP8_WGMMA]
    listed.append(rules.FP8_MMA)
    listed += dict.fromkeys(rules.mma(*case) for case in product((32, 64), (False, True), GPUS.values()))
    for (kind, _), sides in families.items():
        ups, downs = (cycle(sorted(side, key=astuple)) for side in sides)
        listed += [kind(next(ups), next(downs)) for _ in range(max(map(len, sides)))]
    return listed


def most_top_k(chosen: plans.Plan) -> int:
    return rules.DIRECT_WARPS // chosen.down.split_k if isinstance(chosen, plans.Direct) else MAX_TOP_K


def linear_gemvs() -> list[plans.GemvConfig]:
    layers = (
        LinearSpec("nvfp4", 1, rows, columns, False) for rows, columns in product((*_SIZES, 10**5), (128, 256, *_SIZES))
    )
    found = {linear.linear(layer, tokens, gpu, False) for layer, tokens, gpu in product(layers, _TOKENS, GPUS.values())}
    return sorted((each for each in found if isinstance(each, plans.GemvConfig)), key=astuple)


def packed_on_meta(geometry: Geometry, biased: bool, block_scaled: bool = False) -> Packed:
    packed = (BlockScaledLayout if block_scaled else RecordLayout)(geometry, torch.device("meta")).allocate(biased)
    return packed._replace(input_scales=packed.factors)
