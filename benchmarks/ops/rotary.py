"""`rope` against `torch.compile` of its reference. Both write new tensors."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.ops.harness import TOKENS, Row, against_compiled, normal
from nibblemoe import ops, reference

ENTRIES = 8192
# The heads of q and of k, their size, the part that turns, and the style.
CASES = {
    "NeoX 32+8 x 128": (32, 8, 128, 128, {}),
    "NeoX 16+2 x 64 of 256": (16, 2, 256, 64, {}),
    "inverse 128 x last 64 of 512": (128, 0, 512, 64, {"interleaved": True, "at_end": True, "inverse": True}),
}


def _inputs(tokens: int, q_heads: int, k_heads: int, size: int, width: int) -> list[torch.Tensor | None]:
    q, k, _ = normal(tokens, q_heads + 2 * k_heads, size).split([q_heads, k_heads, k_heads], 1)
    angles = 10 * normal(ENTRIES, width // 2, dtype=torch.float32)
    positions = torch.randint(ENTRIES, (tokens,), device="cuda")
    return [q, k if k_heads else None, positions, torch.cat((angles.cos(), angles.sin()), 1)]


def rows() -> Iterator[Row]:
    for name, (*sizes, style) in CASES.items():
        for tokens in TOKENS:
            functions = partial(ops.rope, **style), partial(reference.rope, **style)
            yield against_compiled(f"rope {name}, T={tokens}", partial(_inputs, tokens, *sizes), *functions)
