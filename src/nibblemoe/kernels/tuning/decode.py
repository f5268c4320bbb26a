"""The tiles of a decoding step's kernels, fitted on an H100."""

from dataclasses import dataclass

from nibblemoe.kernels.block import Heads
from nibblemoe.kernels.layouts.records import STEP_COLUMNS, padded
from nibblemoe.kernels.spec import LinearSpec
from nibblemoe.kernels.tuning.device import Gpu
from nibblemoe.kernels.tuning.linear import linear_gemv
from nibblemoe.kernels.tuning.planner import planner
from nibblemoe.kernels.tuning.plans import GemvConfig

MOST_TOKENS = 16  # that a GEMV takes


@dataclass(frozen=True)
class RowTile:
    """A program's warps split K. In one step a warp multiplies `fold` parts of each of its rows."""

    warps: int
    held: int  # steps whose weights are in registers at once
    fold: int = 1  # 1, 2, 4 or 8; more than 1 only for one token
    vector: int = 8  # weights that a lane loads at once; a part has four lanes

    @property
    def rows(self) -> int:
        return 16 // self.fold

    @property
    def part(self) -> int:
        return 4 * self.vector


@dataclass(frozen=True)
class KeyTile:
    """`splits` programs take turns over the cache of one key head, `block_n` keys at a time."""

    splits: int
    block_n: int
    warps: int


@dataclass(frozen=True)
class PromptTile:
    block_m: int
    block_n: int
    warps: int
    stages: int


def _power_of_two(most: int) -> int:
    return 1 << max(most, 1).bit_length() - 1


@planner("rows", RowTile, lambda *_: {})
def rows(count: int, columns: int, tokens: int, itemsize: int, scaled: int, gpu: Gpu) -> RowTile:
    """For `count` rows whose widest weights have `itemsize` bytes, and whose scales change every `scaled` columns.

    What fits the GPU's registers is all loaded before the wait, and the rest streams through small programs. A fold
    makes a load take 128 bytes of a row, which is a fifth faster than 64.
    """
    vector = 16 if itemsize == 1 and scaled % 64 == 0 else 8
    fits = count * columns * 2 <= gpu.num_sms << 17
    fold = 2 if tokens == 1 and (itemsize > 1 or (not fits and count < 1 << 15)) else 1
    warps = _power_of_two(2 * -(-columns // (32 * vector if fits else 1024)) - 1)
    held = 2 if itemsize > 2 else 8 if fits and tokens <= 8 and columns <= 4096 else 4 // (fold if itemsize == 1 else 1)
    return RowTile(min(max(warps, 1 if fits else 4), 16), held, fold, vector)


@planner("projections", GemvConfig, lambda *_: {})
def projections(layer: LinearSpec, tokens: int, gpu: Gpu) -> GemvConfig:
    """For FP4 matrices that share a launch. Where the registers hold them, they are all loaded before the wait."""
    steps = padded(layer.columns) // STEP_COLUMNS
    if tokens <= 8 and 16 <= steps <= 64 and layer.rows * layer.columns <= gpu.num_sms << 17:
        return GemvConfig(_power_of_two(2 * -(-steps // 4) - 1), 1, 4)
    return linear_gemv(layer, tokens, gpu)


@planner("keys", KeyTile, lambda *_: {})
def keys(heads: Heads, batch: int, gpu: Gpu) -> KeyTile:
    block_n = 64 if heads.padded <= 128 else 32
    splits = min(_power_of_two(gpu.num_sms * (1 + (batch > 1)) // (heads.kv_heads * batch)), 64)
    if heads.window:
        splits = min(splits, _power_of_two(2 * -(-heads.window // block_n) - 1))
    return KeyTile(splits, block_n, 4)


@planner("prompt", PromptTile, lambda *_: {})
def prompt(heads: Heads, gpu: Gpu) -> PromptTile:
    if heads.padded > 128:
        return PromptTile(64, 32, 8, 2)
    return PromptTile(128, 64, 8, 3) if gpu.wgmma else PromptTile(64, 32, 4, 2)
