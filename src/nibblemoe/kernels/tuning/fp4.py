"""The rules that choose an FP4 layer's plan, from its sizes, the batch and the GPU. Tiles were fitted on Hopper."""

import math
from dataclasses import replace
from functools import lru_cache

from nibblemoe.kernels.layouts.records import GROUP_ROWS, STEP_COLUMNS, padded
from nibblemoe.kernels.spec import LayerSpec, LinearSpec
from nibblemoe.kernels.tuning import tuned
from nibblemoe.kernels.tuning.device import Gpu
from nibblemoe.kernels.tuning.planner import planner
from nibblemoe.kernels.tuning.plans import BlockScaled, Direct, Gemv, GemvConfig, Mma, Plan, Wgmma

_FP8_PAIRS = 48  # an expert, from which FP8 gains on large experts, and loses under 5% on small ones
_WIDE_FP8_PAIRS = 320  # above which tiles of 192 are fewer than those of 160
DIRECT_WARPS = 16  # of a program, which takes all of a token's pairs

BLOCK_SCALED_WIDTHS = 16, 128
NARROW_WGMMA = Wgmma((8, 16, 24, 32), 7, spare_shifts=True, programs=2, streams=True)
SMALL_WGMMA = Wgmma((*range(16, 64, 8), 64, 80, 96), 10, spare_shifts=True, streams=True)
LARGE_WGMMA = Wgmma((*range(16, 96, 16), *range(96, 161, 8)), 7)
FP8_WGMMA = Wgmma(tuple(range(16, 161, 16)), 11, fp8=True)
WIDE_FP8_WGMMA = Wgmma((16, 32, 64, *range(96, 193, 16)), 10, fp8=True)
FP8_MMA = Mma(fp8=True)


def gemm_faults(
    kernel: object, layer: LayerSpec | LinearSpec, full_range: bool, gpu: Gpu, fp16: bool
) -> dict[str, bool]:
    wgmma, block_scaled = isinstance(kernel, Wgmma), isinstance(kernel, BlockScaled)
    return {
        "the weights are laid out for another kernel": block_scaled != layer.block_scaled,
        f"sm_{gpu.arch} has no wgmma": wgmma and not gpu.wgmma,
        "its widths must rise in multiples of 8, to one of 32": isinstance(kernel, Wgmma) and not _has_widths(kernel),
        f"its stages do not fit sm_{gpu.arch}": isinstance(kernel, Mma) and kernel.shared_bytes > gpu.shared_bytes,
        "wgmma cannot take float16 under full-range scales": wgmma and two_passes(layer, full_range, fp16),
    }


def _has_widths(plan: Wgmma) -> bool:
    widest = plan.widths[-1]
    return widest % 32 == 0 and list(plan.widths) == [each for each in range(8, widest + 1, 8) if each in plan.widths]


def two_passes(layer: LayerSpec | LinearSpec, full_range: bool, fp16: bool) -> bool:
    """Full-range scales meet float16 tokens in two passes over registers, which only mma.sync can make."""
    return fp16 and full_range and layer.precision != "w4a4"


def _faults(plan: Plan, layer: LayerSpec, tokens: int, top_k: int, gpu: Gpu, fp16: bool) -> dict[str, bool]:
    faults = gemm_faults(plan, layer, layer.full_range_up, gpu, fp16)
    if isinstance(plan, Direct | Gemv):
        (up_groups, _), (down_groups, _), up, down = *_sizes(layer), plan.up, plan.down
        faults["batch_invariant needs a GEMM"] = layer.batch_invariant
        faults["its groups do not divide the layer's"] = bool(up_groups % up.groups or down_groups % down.groups)
    if isinstance(plan, Direct):
        faults["w4a4 needs sorted rows"] = layer.precision == "w4a4"
        faults["it takes a width of 8 and one group"] = {(each.width, each.groups) for each in (up, down)} != {(8, 1)}
        faults[f"top-{top_k} needs too many warps"] = down.split_k * top_k > DIRECT_WARPS
    elif isinstance(plan, Gemv):
        faults["it takes one width, and two tiles a warp"] = (up.width, up.m_tiles, down.m_tiles) != (down.width, 2, 2)
    elif getattr(plan, "fp8", False):
        faults["FP8 needs w4a8, and scales that are not full-range"] = not _may_use_fp8(layer)
    return faults


@planner("experts", Plan, _faults)
def experts(layer: LayerSpec, tokens: int, top_k: int, gpu: Gpu, fp16: bool) -> Plan:
    if gpu.tuned and (saved := tuned.look_up(gpu.tuned, layer, tokens, top_k)):
        plan = _named(saved[1], layer, saved[0], top_k, gpu, fp16)
        if plan is not None and getattr(plan, "fp8", False) == uses_fp8(layer, tokens, top_k):
            return plan
    return by_rule(layer, tokens, top_k, gpu, fp16)


@lru_cache(maxsize=1024)
def _named(text: str, layer: LayerSpec, tokens: int, top_k: int, gpu: Gpu, fp16: bool) -> Plan | None:
    """A file can only choose among the tested plans. One that does not suit this call leaves it to the rule."""
    return next((plan for plan in candidates(layer, tokens, top_k, gpu, fp16) if repr(plan) == text), None)


def candidates(layer: LayerSpec, tokens: int, top_k: int, gpu: Gpu, fp16: bool) -> list[Plan]:
    """What `nibblemoe tune` times. The rule's own choice is the first."""
    found, pairs = [by_rule(layer, tokens, top_k, gpu, fp16)], tokens * top_k / layer.routed_experts
    if layer.batch_invariant or layer.block_scaled or uses_fp8(layer, tokens, top_k):
        return found
    if pairs <= 32:
        for other in (replace(gpu, num_sms=max(1, int(share * gpu.num_sms))) for share in (1, 0.5, 2)):
            found += [gemv(layer, tokens, top_k, other)] + [direct(layer, tokens, top_k, other)] * (pairs <= 1)
    if pairs >= 2:
        found += [mma(width, wide, gpu) for width in (32, 64) for wide in (False, True)]
        found += [NARROW_WGMMA, SMALL_WGMMA, LARGE_WGMMA] * (gpu.wgmma and not layer.portable)
    return [plan for plan in dict.fromkeys(found) if not any(_faults(plan, layer, tokens, top_k, gpu, fp16).values())]


def by_rule(layer: LayerSpec, tokens: int, top_k: int, gpu: Gpu, fp16: bool) -> Plan:
    pairs = tokens * top_k
    if layer.block_scaled:
        many = layer.batch_invariant or pairs > BLOCK_SCALED_WIDTHS[0] * layer.routed_experts
        return BlockScaled(BLOCK_SCALED_WIDTHS[many])
    if layer.batch_invariant or pairs > _gemv_pairs(layer, gpu, fp16) * layer.routed_experts:
        return gemm(layer, tokens, top_k, gpu, fp16)
    # Pairs that name an earlier pair's expert, on average, among those that this layer holds.
    repeats = pairs * (pairs - top_k) * layer.experts / (2 * layer.routed_experts**2)
    idle = pairs * (1 - layer.experts / layer.routed_experts)  # whose warps still dequantise, in the down GEMM
    repeated = (repeats * (layer.up.matrices + 1) + idle) * layer.hidden * layer.inner
    unsorted = top_k <= DIRECT_WARPS and layer.precision != "w4a4"  # which rounds its rows in sorted order
    if unsorted and repeated <= gpu.repeated_weights:
        return direct(layer, tokens, top_k, gpu)
    return gemv(layer, tokens, top_k, gpu)


@planner("grouped", Gemv | Wgmma | Mma, _faults)
def grouped(layer: LayerSpec, tokens: int, top_k: int, gpu: Gpu, fp16: bool) -> Gemv | Wgmma | Mma:
    """For rows that are sorted already, and the layer's up GEMM alone."""
    if layer.batch_invariant or tokens * top_k > gpu.gemv_pairs[2] * layer.experts:
        return gemm(layer, tokens, top_k, gpu, fp16)
    return gemv(layer, tokens, top_k, gpu)


def _fills(layer: LayerSpec, gpu: Gpu) -> bool:
    """Whether one tile for each expert gives every SM several programs of 256 rows, in both GEMMs."""
    return layer.experts * min(groups for groups, _ in _sizes(layer)) >= gpu.across_sms(gpu.wide_groups_per_sm)


def _takes_wgmma(layer: LayerSpec, gpu: Gpu, fp16: bool) -> bool:
    return gpu.wgmma and not layer.portable and not two_passes(layer, layer.full_range_up, fp16)


def _gemv_pairs(layer: LayerSpec, gpu: Gpu, fp16: bool) -> float:
    if not _fills(layer, gpu):
        return gpu.gemv_pairs[2]
    return gpu.wgmma_pairs if _takes_wgmma(layer, gpu, fp16) else gpu.gemv_pairs[1]


def _may_use_fp8(layer: LayerSpec) -> bool:
    return layer.precision == "w4a8" and not (layer.full_range_up or layer.full_range_down)


def uses_fp8(layer: LayerSpec, tokens: int, top_k: int) -> bool:
    """On a GPU. With few pairs an expert the weights' bytes set the time, and rounding would only add error."""
    return _may_use_fp8(layer) and (layer.batch_invariant or tokens * top_k >= _FP8_PAIRS * layer.routed_experts)


def gemm(layer: LayerSpec, tokens: int, top_k: int, gpu: Gpu, fp16: bool) -> Wgmma | Mma:
    fp8 = uses_fp8(layer, tokens, top_k)
    pairs, twice = tokens * top_k / layer.routed_experts, two_passes(layer, layer.full_range_up, fp16)
    if not _takes_wgmma(layer, gpu, fp16):
        wide = (_fills(layer, gpu) or pairs > gpu.small_wgmma_pairs) and not twice
        return FP8_MMA if fp8 else mma(32 if pairs <= gpu.narrow_pairs else 64, wide, gpu)
    if fp8:
        spills = not layer.gated or layer.activation.curve.kind == "erf"  # its activation, beside the widest tile
        return WIDE_FP8_WGMMA if pairs > _WIDE_FP8_PAIRS and not spills else FP8_WGMMA
    if pairs <= gpu.narrow_pairs and _fills(layer, gpu):
        return NARROW_WGMMA
    return SMALL_WGMMA if pairs <= gpu.small_wgmma_pairs else LARGE_WGMMA


def mma(width: int, wide: bool, gpu: Gpu) -> Mma:
    """The deepest pipeline of which an SM holds two. If it may be `wide`, with two groups a warp where those fit."""
    tiles = (Mma(width, False, 16, groups, stages, True) for groups in (2, 1)[not wide :] for stages in (4, 3))
    return next(tile for tile in tiles if 2 * tile.shared_bytes + 1024 <= gpu.shared_bytes)


def direct(layer: LayerSpec, tokens: int, top_k: int, gpu: Gpu) -> Direct:
    """So little work has to be cut finely enough to fill the GPU, and no finer than runs at once."""
    (groups, steps), (down_groups, down_steps) = _sizes(layer)
    pairs, resident = tokens * top_k, resident_warps(gpu, 1)
    if 8 * pairs * groups <= resident:
        up = GemvConfig(4, 1, 2)
    else:
        deep = [(4, 2)] if steps <= 32 else []  # with a longer K, one step at a time measures faster
        up = _one_wave(gpu, pairs * groups, *deep, (4, 1), (2, 2), (2, 1)) or GemvConfig(2, 2, 2)
    warps = 2 * pairs * down_groups
    split = power_of_two(min(resident // 2 // warps, down_steps // 4, DIRECT_WARPS // top_k))
    return Direct(up, GemvConfig(split, 1, 4 if 2 * split * warps <= resident else 2))


def gemv(layer: LayerSpec, tokens: int, top_k: int, gpu: Gpu) -> Gemv:
    (up_groups, up_steps), (down_groups, down_steps) = _sizes(layer)
    routed = layer.experts * (1 - max(0, 1 - top_k / layer.routed_experts) ** tokens)  # experts, on average
    if tokens * top_k > gpu.gemv_pairs[0] * layer.routed_experts:
        up, down = _gemv_of_16(gpu, routed * up_groups, up_steps), _gemv_of_16(gpu, routed * down_groups, down_steps)
    elif routed * up_groups > gpu.across_sms(gpu.two_waves_per_sm) and up_steps <= 64:
        up, down = GemvConfig(1, 2, 2), _gemv_of_8(down_steps)
    else:
        # Most ids may belong to other ranks, and then a few warps with a long K would be all that runs.
        whole = [(1, 2), (1, 1)] if up_steps <= 64 else []
        up = _one_wave(gpu, routed * up_groups, (4, 2), (2, 2), *whole) or _gemv_of_8(up_steps)
        down = _gemv_of_8(down_steps)
    return Gemv(_four_warps(up, up_groups), _four_warps(down, down_groups))


def resident_warps(gpu: Gpu, k_steps: int) -> int:
    return gpu.across_sms(gpu.gemv_warps_per_sm[k_steps - 1])


def _sizes(layer: LayerSpec) -> tuple[tuple[int, int], tuple[int, int]]:
    """An expert's row groups and steps, in the up GEMM and in the down GEMM."""
    hidden, inner = padded(layer.hidden), padded(layer.inner)
    up = layer.up.matrices * inner // GROUP_ROWS, hidden // STEP_COLUMNS
    return up, (hidden // GROUP_ROWS, inner // STEP_COLUMNS)


def _one_wave(gpu: Gpu, groups: float, *cuts: tuple[int, int]) -> GemvConfig | None:
    """The first (split_k, k_steps) at which all row groups run at once. A short second wave would leave memory idle."""
    fits = (GemvConfig(split, 2, steps) for split, steps in cuts if split * groups <= resident_warps(gpu, steps))
    return next(fits, None)


def _gemv_of_8(steps: int) -> GemvConfig:
    return GemvConfig(8 if steps >= 176 else power_of_two(min(steps // 12, 4)), 2, 2)


def _gemv_of_16(gpu: Gpu, groups: float, steps: int) -> GemvConfig:
    """The split-K reduction costs more here, so K is split only if it is long or the GPU would not be full."""
    split = power_of_two(min(max(steps // 32, int(resident_warps(gpu, 2) / groups)), steps // 8, 4))
    return GemvConfig(split, 2, 2 if steps >= 32 and steps % (2 * split) == 0 else 1, 16)


def _four_warps(config: GemvConfig, groups: int) -> GemvConfig:
    return replace(config, groups=math.gcd(max(1, 4 // config.split_k), groups))


def power_of_two(most: int) -> int:
    """The largest that is at most `most`, and at least 1."""
    return 1 << max(most, 1).bit_length() - 1


def largest_threshold(layer: LayerSpec, top_k: int, gpu: Gpu) -> int:
    """A number of tokens from which on the plan no longer changes."""
    pairs = max(_WIDE_FP8_PAIRS if _may_use_fp8(layer) else 0, gpu.small_wgmma_pairs)
    by_rules = pairs * layer.routed_experts // top_k + 1
    return max([by_rules, *(2 * tokens for tokens in gpu.tuned.get(tuned.key_of(layer, top_k), ()))])


def tokens_at_once(layer: LayerSpec, top_k: int) -> int:
    """Longer batches run in parts, which bounds the scratch memory and keeps offsets into it within 32 bits."""
    return max(1, min(1 << 16, (1 << 30) // max(padded(layer.hidden), padded(layer.inner))) // top_k)
