"""Which kernels run a call, and with which tiles: a pure function of the layer, the batch and the architecture."""

from __future__ import annotations

from dataclasses import dataclass

from nibblemoe.kernels.records import GROUP_ROWS, STEP_COLUMNS, padded
from nibblemoe.kernels.spec import LayerSpec

MAX_TOP_K = 16
OLDEST_ARCH = 80
OLDEST_FP8_ARCH = 89
HOPPER = 90

# These and the tiles below come from an H100.
_GEMV_PAIRS = 10  # an expert, on average, up to which streaming beats staging
_NARROW_PAIRS = 64  # and up to which a deeper ring gains more than wider tiles
_FP8_PAIRS = 48  # an expert, on average, from which FP8 is no slower
_REPEATED_WEIGHTS = 16_000_000  # reading these again takes as long as a sort and a combine
_RESIDENT_WARPS = {1: 4800, 2: 3500}  # of a streaming kernel with two tiles a warp, by its depth


@dataclass(frozen=True)
class Tiling:
    """An expert's pairs go to the fewest tiles of at most `width`, shared out as evenly as steps of `unit` allow."""

    width: int
    unit: int


@dataclass(frozen=True)
class Stream:
    """The tile of a kernel that streams weights from global memory straight into registers."""

    split: int  # warps that share the K of one expert's rows
    tiles: int  # 16-row tiles a warp: 1 or 2
    depth: int  # 64-column steps that a warp loads at once
    width: int = 8  # the most pairs in a tile: 8 or 16


@dataclass(frozen=True)
class Direct:
    up: Stream
    down: Stream


@dataclass(frozen=True)
class Gemv:
    up: Stream
    down: Stream

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.up.width, self.up.width)


@dataclass(frozen=True)
class Wgmma:
    widths: tuple[int, ...] = (16, 32, 64, 96, 128, 160)
    stages: int = 7
    unit: int = 32
    fp8: bool = False

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.widths[-1], self.unit)


@dataclass(frozen=True)
class Mma:
    width: int = 64
    fp8: bool = False

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.width, self.width)


Plan = Direct | Gemv | Wgmma | Mma


def choose(layer: LayerSpec, tokens: int, top_k: int, arch: int, fp16: bool) -> Plan:
    pairs = tokens * top_k
    if layer.batch_invariant or pairs > _GEMV_PAIRS * layer.experts:
        return large(layer, tokens, top_k, arch, fp16)
    repeats = pairs * (pairs - top_k) / (2 * layer.experts)  # pairs that name an earlier pair's expert, on average
    if repeats * (layer.up.matrices + 1) * layer.hidden * layer.inner <= _REPEATED_WEIGHTS:
        return direct(layer, tokens, top_k)
    return gemv(layer, tokens, top_k)


def uses_fp8(layer: LayerSpec, tokens: int, top_k: int) -> bool:
    """On a GPU. With few pairs an expert the weights' bytes set the time, and rounding would only add error."""
    if layer.precision != "w4a8" or layer.wide_up or layer.wide_down:
        return False
    return layer.batch_invariant or tokens * top_k >= _FP8_PAIRS * layer.experts


def large(layer: LayerSpec, tokens: int, top_k: int, arch: int, fp16: bool) -> Wgmma | Mma:
    """Wide weights meet float16 tokens in two passes over registers, which only mma.sync can make."""
    fp8 = uses_fp8(layer, tokens, top_k)
    if arch != HOPPER or layer.portable or (fp16 and layer.wide_up):
        return Mma(fp8=fp8)
    if fp8:
        return Wgmma(stages=11, fp8=True)
    return Wgmma((16, 32, 64, 96), 10) if tokens * top_k <= _NARROW_PAIRS * layer.experts else Wgmma()


def direct(layer: LayerSpec, tokens: int, top_k: int) -> Direct:
    """So little work has to be cut finely enough to fill the GPU, and no finer than runs at once."""
    resident, groups = _RESIDENT_WARPS[1], tokens * top_k * _up_groups(layer)
    up = Stream(4, 1, 2) if 8 * groups <= resident else _one_wave(groups) or Stream(2, 2, 2)
    warps = tokens * top_k * padded(layer.hidden) // 16
    split = _power_of_two(min(resident // 2 // warps, _steps(layer.inner) // 8, MAX_TOP_K // top_k))
    return Direct(up, Stream(split, 1, 4 if 2 * split * warps <= resident else 2))


def gemv(layer: LayerSpec, tokens: int, top_k: int) -> Gemv:
    up, down = _steps(layer.hidden), _steps(layer.inner)
    if tokens * top_k > 3 * layer.experts:
        return Gemv(_wide(up), _wide(down))
    routed = layer.experts * (1 - max(0, 1 - top_k / layer.experts) ** tokens)  # experts, on average
    return Gemv(_one_wave(routed * _up_groups(layer)) or _narrow(up), _narrow(down))


def _one_wave(groups: float) -> Stream | None:
    """The finest cut of these row groups that all runs at once. A short second wave would leave the memory idle."""
    cuts = Stream(4, 2, 2), Stream(4, 2, 1), Stream(2, 2, 2), Stream(2, 2, 1), Stream(1, 2, 2)
    return next((cut for cut in cuts if cut.split * groups <= _RESIDENT_WARPS[cut.depth]), None)


def _narrow(steps: int) -> Stream:
    return Stream(8 if steps >= 176 else _power_of_two(min(steps // 12, 4)), 2, 2)


def _wide(steps: int) -> Stream:
    split = _power_of_two(min(steps // 16, 4))
    return Stream(split, 2, 2 if split > 1 and steps % (2 * split) == 0 else 1, 16)


def _up_groups(layer: LayerSpec) -> int:
    return layer.up.matrices * padded(layer.inner) // GROUP_ROWS


def _steps(columns: int) -> int:
    return padded(columns) // STEP_COLUMNS


def _power_of_two(most: int) -> int:
    """The largest that is at most `most`, and at least 1."""
    return 1 << max(most, 1).bit_length() - 1


def largest_threshold(layer: LayerSpec, top_k: int) -> int:
    """A number of tokens from which on the plan no longer changes."""
    return max(_FP8_PAIRS, _NARROW_PAIRS) * layer.experts // top_k + 2


def tokens_at_once(layer: LayerSpec, top_k: int) -> int:
    """Longer batches run in parts, which bounds the scratch memory and keeps offsets into it within 32 bits."""
    return max(1, min(1 << 16, (1 << 30) // max(padded(layer.hidden), padded(layer.inner))) // top_k)
