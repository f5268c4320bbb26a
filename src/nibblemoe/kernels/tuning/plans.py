"""The plans of FP4 layers: which kernels run, and their tiles. A width is a tile's pairs, its BLOCK_N."""

from dataclasses import dataclass
from typing import NamedTuple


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
    programs: int = 1  # on an SM. Two have half the registers each
    streams: bool = False  # weights leave L2 before activations do, which pays where one tile reads them

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.widths[-1], 32)

    @property
    def token_bytes(self) -> int:
        """In a stage, which has 64 columns."""
        return 64 if self.fp8 else 128

    @property
    def tile_bytes(self) -> int:
        return self.widths[-1] * self.token_bytes


@dataclass(frozen=True)
class Mma:
    width: int = 64
    fp8: bool = False
    unit: int = 32  # a tile runs at the least multiple of this that holds its pairs
    groups: int = 1  # of 32 rows, for each warp
    stages: int = 3
    spare_shifts: bool = False  # as in `Wgmma`

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.width, self.unit)

    @property
    def shared_bytes(self) -> int:
        """At most. A stage has four warps' records, and 64 columns of the tokens."""
        return self.stages * (4 * self.groups * 1152 + 128 * self.width)


@dataclass(frozen=True)
class BlockScaled:
    """Block-scaled MMA, for w4a4."""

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


@dataclass(frozen=True)
class Expanded:
    """A linear layer by cuBLAS, on codes times block scales in bfloat16, which holds those exactly."""
