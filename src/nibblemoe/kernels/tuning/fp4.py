"""Which kernels run a call, and with which tiles: a pure function of the layer, the batch and the architecture."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from nibblemoe.kernels.layouts.records import GROUP_ROWS, STEP_COLUMNS, padded
from nibblemoe.kernels.spec import LayerSpec, LinearSpec

MAX_TOP_K = 16
OLDEST_ARCH = 80
OLDEST_FP8_ARCH = 89
HOPPER = 90
BLOCK_SCALED_MAJORS = 10, 12  # compute capabilities whose tensor cores multiply FP4
BLOCK_SCALED_WIDTHS = 16, 128  # of their tiles of pairs

# These numbers and the tiles below were fitted on an H100. The first four are pairs an expert, on average.
_NARROW_GEMV_PAIRS = 3  # up to which few experts have more than 8
_GEMV_PAIRS = 10  # up to which streaming beats staging
_FP8_PAIRS = 48  # from which FP8 gains on large experts, and loses under 5% on small ones
_NARROW_WGMMA_PAIRS = 64  # up to which a deeper pipeline gains more than wider tiles do
_REPEATED_WEIGHTS = 16_000_000  # reading these again takes as long as a sort and a combine
_STREAMED_GROUPS = 768  # of a linear layer, over all its tiles of tokens, up to which streaming beats staging
_RESIDENT_WARPS = {1: 4800, 2: 3500}  # of a streaming kernel with two tiles a warp, by its k_steps


@dataclass(frozen=True)
class Tiling:
    """An expert's pairs go to the fewest tiles of at most `width`, shared out as evenly as steps of `unit` allow."""

    width: int
    unit: int


@dataclass(frozen=True)
class GemvConfig:
    """The tile of a GEMV, which streams weights from global memory straight into registers."""

    split_k: int  # warps that share the K of one expert's rows
    m_tiles: int  # 16-row tiles a warp: 1 or 2
    k_steps: int  # 64-column steps that a warp loads at once
    width: int = 8  # the most pairs in a tile: 8 or 16
    groups: int = 1  # of 32 rows, whose warps share a program and so find the tokens in L1


@dataclass(frozen=True)
class Direct:
    """No sort: each pair reads its expert by itself."""

    up: GemvConfig
    down: GemvConfig


@dataclass(frozen=True)
class Gemv:
    up: GemvConfig
    down: GemvConfig

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.up.width, self.up.width)


@dataclass(frozen=True)
class Wgmma:
    widths: tuple[int, ...]  # of tiles, rising
    stages: int  # of the pipeline: as many as shared memory holds
    fp8: bool = False
    spare_shifts: bool = False  # pays where dequantising, not multiplying, sets the pace

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.widths[-1], 32)


@dataclass(frozen=True)
class Mma:
    width: int = 64
    fp8: bool = False

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.width, self.width)


@dataclass(frozen=True)
class BlockScaled:
    """Block-scaled tensor cores."""

    width: int

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.width, self.width)


Sorted = Gemv | Wgmma | Mma | BlockScaled  # which work through a list of tiles
Plan = Direct | Sorted


class Tiled(NamedTuple):
    """A large-batch kernel under a linear layer, and the tokens of a tile."""

    kernel: Wgmma | Mma | BlockScaled
    width: int


SMALL_WGMMA = Wgmma((16, 32, 64, 96), 10, spare_shifts=True)
LARGE_WGMMA = Wgmma((16, 32, 64, 96, 128, 160), 7)
FP8_WGMMA = Wgmma(LARGE_WGMMA.widths, 11, fp8=True)


def choose(layer: LayerSpec, tokens: int, top_k: int, arch: int, fp16: bool) -> Plan:
    pairs = tokens * top_k
    if layer.block_scaled:
        return BlockScaled(
            BLOCK_SCALED_WIDTHS[layer.batch_invariant or pairs > BLOCK_SCALED_WIDTHS[0] * layer.routed_experts]
        )
    if layer.batch_invariant or pairs > _GEMV_PAIRS * layer.routed_experts:
        return large(layer, tokens, top_k, arch, fp16)
    # Pairs that name an earlier pair's expert, on average, among those that this layer holds.
    repeats = pairs * (pairs - top_k) * layer.experts / (2 * layer.routed_experts**2)
    idle = pairs * (1 - layer.experts / layer.routed_experts)  # whose warps still dequantise, in the down GEMM
    repeated = (repeats * (layer.up.matrices + 1) + idle) * layer.hidden * layer.inner
    if repeated <= _REPEATED_WEIGHTS and layer.precision != "w4a4":  # which rounds its rows in sorted order
        return direct(layer, tokens, top_k)
    return gemv(layer, tokens, top_k)


def uses_fp8(layer: LayerSpec, tokens: int, top_k: int) -> bool:
    """On a GPU. With few pairs an expert the weights' bytes set the time, and rounding would only add error."""
    if layer.precision != "w4a8" or layer.full_range_up or layer.full_range_down:
        return False
    return layer.batch_invariant or tokens * top_k >= _FP8_PAIRS * layer.routed_experts


def large(layer: LayerSpec, tokens: int, top_k: int, arch: int, fp16: bool) -> Wgmma | Mma:
    """Full-range scales meet float16 tokens in two passes over registers, which only mma.sync can make."""
    fp8 = uses_fp8(layer, tokens, top_k)
    if arch != HOPPER or layer.portable or (fp16 and layer.full_range_up and layer.precision != "w4a4"):
        return Mma(fp8=fp8)
    if fp8:
        return FP8_WGMMA
    return SMALL_WGMMA if tokens * top_k <= _NARROW_WGMMA_PAIRS * layer.routed_experts else LARGE_WGMMA


def direct(layer: LayerSpec, tokens: int, top_k: int) -> Direct:
    """So little work has to be cut finely enough to fill the GPU, and no finer than runs at once."""
    (groups, steps), (down_groups, down_steps) = _sizes(layer)
    pairs, resident = tokens * top_k, _RESIDENT_WARPS[1]
    if 8 * pairs * groups <= resident:
        up = GemvConfig(4, 1, 2)
    else:
        deep = [(4, 2)] if steps <= 32 else []  # on longer streams k_steps 1 measures faster
        up = _one_wave(pairs * groups, *deep, (4, 1), (2, 2), (2, 1)) or GemvConfig(2, 2, 2)
    warps = 2 * pairs * down_groups
    split = _power_of_two(min(resident // 2 // warps, down_steps // 4, MAX_TOP_K // top_k))
    return Direct(up, GemvConfig(split, 1, 4 if 2 * split * warps <= resident else 2))


def gemv(layer: LayerSpec, tokens: int, top_k: int) -> Gemv:
    (up_groups, up_steps), (down_groups, down_steps) = _sizes(layer)
    routed = layer.experts * (1 - max(0, 1 - top_k / layer.routed_experts) ** tokens)  # experts, on average
    if tokens * top_k > _NARROW_GEMV_PAIRS * layer.routed_experts:
        up, down = _gemv_of_16(routed * up_groups, up_steps), _gemv_of_16(routed * down_groups, down_steps)
    elif routed * up_groups > 6500 and up_steps <= 64:  # two waves or more, of short streams
        up, down = GemvConfig(1, 2, 2), _gemv_of_8(down_steps)
    else:
        # Most ids may belong to other ranks, and then a few warps with long streams would be all that runs.
        whole = [(1, 2), (1, 1)] if up_steps <= 64 else []
        up = _one_wave(routed * up_groups, (4, 2), (2, 2), *whole) or _gemv_of_8(up_steps)
        down = _gemv_of_8(down_steps)
    return Gemv(_four_warps(up, up_groups), _four_warps(down, down_groups))


def _sizes(layer: LayerSpec) -> tuple[tuple[int, int], tuple[int, int]]:
    """An expert's row groups and steps, in the up GEMM and in the down GEMM."""
    hidden, inner = padded(layer.hidden), padded(layer.inner)
    up = layer.up.matrices * inner // GROUP_ROWS, hidden // STEP_COLUMNS
    return up, (hidden // GROUP_ROWS, inner // STEP_COLUMNS)


def _one_wave(groups: float, *cuts: tuple[int, int]) -> GemvConfig | None:
    """The first (split, k_steps) at which all row groups run at once. A short second wave would leave memory idle."""
    return next(
        (GemvConfig(split, 2, k_steps) for split, k_steps in cuts if split * groups <= _RESIDENT_WARPS[k_steps]), None
    )


def _gemv_of_8(steps: int) -> GemvConfig:
    return GemvConfig(8 if steps >= 176 else _power_of_two(min(steps // 12, 4)), 2, 2)


def _gemv_of_16(groups: float, steps: int) -> GemvConfig:
    """The split-K reduction costs more here, so K is split only if it is long or the GPU would not be full."""
    split = _power_of_two(min(max(steps // 32, int(_RESIDENT_WARPS[2] / groups)), steps // 8, 4))
    return GemvConfig(split, 2, 2 if steps >= 32 and steps % (2 * split) == 0 else 1, 16)


def _four_warps(config: GemvConfig, groups: int) -> GemvConfig:
    return replace(config, groups=math.gcd(max(1, 4 // config.split_k), groups))


def _power_of_two(most: int) -> int:
    """The largest that is at most `most`, and at least 1."""
    return 1 << max(most, 1).bit_length() - 1


def largest_threshold(layer: LayerSpec, top_k: int) -> int:
    """A number of tokens from which on the plan no longer changes."""
    return max(_FP8_PAIRS, _NARROW_WGMMA_PAIRS) * layer.routed_experts // top_k + 1


def tokens_at_once(layer: LayerSpec, top_k: int) -> int:
    """Longer batches run in parts, which bounds the scratch memory and keeps offsets into it within 32 bits."""
    return max(1, min(1 << 16, (1 << 30) // max(padded(layer.hidden), padded(layer.inner))) // top_k)


def linear(layer: LinearSpec, tokens: int, arch: int, num_sms: int, fp16: bool) -> GemvConfig | Tiled:
    if layer.block_scaled:
        width = BLOCK_SCALED_WIDTHS[tokens > BLOCK_SCALED_WIDTHS[0]]
        return Tiled(BlockScaled(width), width)
    groups, steps = layer.groups * padded(layer.rows) // GROUP_ROWS, padded(layer.columns) // STEP_COLUMNS
    passes = -(-tokens // 16)
    if passes == 1 or passes * groups <= _STREAMED_GROUPS:
        return _linear_gemv(passes * groups, steps, 8 if tokens <= 8 else 16)
    if arch != HOPPER or layer.portable or (fp16 and layer.full_range and layer.precision != "w4a4"):
        return Tiled(Mma(), Mma().width)

    def duration(width: int) -> int:
        """Waves of items, each of which dequantises its weights in the time that it multiplies some 32 tokens."""
        items = -(-tokens // width) * layer.groups * -(-layer.rows // 256)
        return -(-items // num_sms) * (width + 32)

    width = min(LARGE_WGMMA.widths, key=duration)
    return Tiled(SMALL_WGMMA if width in SMALL_WGMMA.widths else LARGE_WGMMA, width)


def _linear_gemv(groups: int, steps: int, width: int) -> GemvConfig:
    split = _power_of_two(min(_RESIDENT_WARPS[2] // groups, steps // 2, 8))
    return GemvConfig(split, 1 if 2 * split * groups <= _RESIDENT_WARPS[2] else 2, 2, width)


def linear_tokens_at_once(layer: LinearSpec) -> int:
    return max(1, min(1 << 18, (1 << 30) // max(padded(layer.rows), padded(layer.columns))) // layer.groups)


def swizzled_gemv(columns: int) -> GemvConfig:
    """For weights that are not repacked, in steps of 128 columns. It depends on K alone, as the order of sums does."""
    return GemvConfig(_power_of_two(min(columns // 256, 4)), 2, 1)
