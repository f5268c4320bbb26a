"""Which kernels run a call, and with which tiles: a pure function of the layer, the batch and the architecture."""

from __future__ import annotations

from dataclasses import dataclass

from nibblemoe.kernels.records import padded
from nibblemoe.kernels.spec import LayerSpec

MAX_TOP_K = 16
OLDEST_ARCH = 80
OLDEST_FP8_ARCH = 89
HOPPER = 90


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
    prefetch: int = 0  # steps of a program's weights that are fetched into L2 at its start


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
    paired: int = 0
    odd: bool = False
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
    if layer.batch_invariant or pairs > 6 * layer.experts:
        return large(layer, tokens, top_k, arch, fp16)
    if tokens == 1 or 4 * pairs <= layer.experts:
        return direct(layer, tokens, top_k)
    return gemv(layer, tokens, top_k)


def uses_fp8(layer: LayerSpec, tokens: int, top_k: int) -> bool:
    """On a GPU. With few pairs an expert the weights' bytes set the time, and rounding would only add error."""
    if layer.precision != "w4a8" or layer.wide_up or layer.wide_down:
        return False
    return layer.batch_invariant or tokens * top_k >= 48 * layer.experts


def large(layer: LayerSpec, tokens: int, top_k: int, arch: int, fp16: bool) -> Wgmma | Mma:
    """Wide weights meet float16 tokens in two passes over registers, which only mma.sync can make."""
    fp8 = uses_fp8(layer, tokens, top_k)
    return Wgmma(fp8=fp8) if arch == HOPPER and not layer.portable and not (fp16 and layer.wide_up) else Mma(fp8=fp8)


def direct(layer: LayerSpec, tokens: int, top_k: int) -> Direct:
    return Direct(Stream(4, 1, 2), Stream(1, 1, 4))


def gemv(layer: LayerSpec, tokens: int, top_k: int) -> Gemv:
    return Gemv(Stream(2, 2, 2), Stream(1, 2, 2))


def largest_threshold(layer: LayerSpec, top_k: int) -> int:
    """A number of tokens from which on the plan no longer changes."""
    return 48 * layer.experts // top_k + 2


def tokens_at_once(layer: LayerSpec, top_k: int) -> int:
    """Longer batches run in parts, which bounds the scratch memory and keeps offsets into it within 32 bits."""
    return max(1, min(1 << 16, (1 << 30) // max(padded(layer.hidden), padded(layer.inner))) // top_k)
