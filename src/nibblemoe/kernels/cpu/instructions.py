"""The instruction sets that the kernel is written for, and the tile that suits each one's registers."""

from dataclasses import dataclass
from itertools import product, starmap

from nibblemoe.formats.spec import FORMATS, Format
from nibblemoe.kernels.layouts.strips import STRIP_ROWS, block_bytes

SPLIT = "split"  # w4a16 with each of a token's values in three int8 parts, which only a fused decoder asks for


@dataclass(frozen=True)
class InstructionSet:
    name: str
    features: frozenset[str]  # by LLVM's names
    lanes: int  # float32 values in a vector
    vectors: int  # a panel is this many vectors of rows
    streamed: int  # up to this many tokens, weights are dequantised in registers and never stored
    group: int  # the most tokens whose accumulators stay in registers while a dequantised tile is multiplied
    amx: bool = False  # a tile in bfloat16 is multiplied by that, and a few tokens never are in bfloat16

    @property
    def panel_rows(self) -> int:
        return self.lanes * self.vectors

    @property
    def dense_group(self) -> int:
        """The most tokens whose sums stay in registers for four rows of unquantised weights."""
        return 3 * self.lanes // 8

    @property
    def looks_up_bytes(self) -> bool:
        """Its fastest table holds 16 bytes."""
        return self.name in ("avx2", "neon")

    @property
    def bfloat16(self) -> bool:
        """It multiplies bfloat16 values as they are, two at a time."""
        return "avx512bf16" in self.features

    @property
    def vnni(self) -> bool:
        return "avx512vnni" in self.features


AMX = frozenset({"amx-tile", "amx-bf16"})
_BFLOAT16 = frozenset({"avx512f", "avx512bw", "avx512vnni", "avx512bf16"})
INSTRUCTION_SETS = {
    each.name: each
    for each in (
        InstructionSet("amx", _BFLOAT16 | AMX, 16, 4, streamed=4, group=6, amx=True),
        InstructionSet("avx512_bf16", _BFLOAT16, 16, 4, streamed=4, group=6),
        InstructionSet("avx512", frozenset({"avx512f"}), 16, 4, streamed=4, group=6),
        InstructionSet("avx2", frozenset({"avx2", "fma", "f16c"}), 8, 2, streamed=3, group=6),
        InstructionSet("neon", frozenset({"neon", "dotprod"}), 8, 2, streamed=3, group=6),
        InstructionSet("portable", frozenset(), 8, 2, streamed=2, group=4),
    )
}


def fastest(features: frozenset[str]) -> InstructionSet:
    """AVX-512's bfloat16 instruction is only known to be faster on AMD's processors, which alone have SSE4a."""
    usable = features if "sse4a" in features or features >= AMX else features - {"avx512bf16"}
    return next(each for each in INSTRUCTION_SETS.values() if each.features <= usable)


@dataclass(frozen=True)
class Variant:
    """What a panel's GEMM is compiled for."""

    instructions: InstructionSet
    format: Format
    fp8: bool  # weights are rounded to E4M3
    parts: int = 0  # int8 numbers that stand for each of a token's values, if the products are integers

    @property
    def name(self) -> str:
        return f"{self.instructions.name}_{self.format.name}{'_fp8' * self.fp8}_{self.parts}"

    @property
    def panel_block_bytes(self) -> int:
        return block_bytes(self.format) * self.instructions.panel_rows // STRIP_ROWS

    @property
    def bfloat16(self) -> bool:
        return self.instructions.bfloat16 and not self.fp8

    @property
    def by_block_tokens(self) -> int:
        """The most tokens for which there are registers to sum each block apart. FP8 rounds code times scale."""
        return 0 if self.fp8 else 2


VARIANTS = {
    variant.name: variant
    for variant in starmap(Variant, product(INSTRUCTION_SETS.values(), FORMATS.values(), (False, True), (0, 1, 3)))
}
