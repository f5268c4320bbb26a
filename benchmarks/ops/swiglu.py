"""`silu_and_mul` against `torch.compile` of its reference."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.ops.harness import TOKENS, Row, against_compiled, normal
from nibblemoe import ops, reference


def _inputs(tokens: int, inner: int) -> list[torch.Tensor]:
    return [normal(tokens, 2 * inner)]


def rows() -> Iterator[Row]:
    for inner in 768, 14336:
        for tokens in TOKENS:
            inputs = partial(_inputs, tokens, inner)
            yield against_compiled(
                f"silu_and_mul {inner}, T={tokens}", inputs, ops.silu_and_mul, reference.silu_and_mul
            )
