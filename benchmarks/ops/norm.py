"""The norms against `torch.compile` of their references."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.ops.harness import TOKENS, Row, against_compiled, normal
from nibblemoe import ops, reference


def _inputs(tensors: int, *shape: int) -> list[torch.Tensor]:
    return [*(normal(*shape) for _ in range(tensors)), normal(shape[-1])]


def rows() -> Iterator[Row]:
    widths = [(2048,), (7168,)]
    for name, tensors, shapes in ("rms_norm", 1, [*widths, (32, 128)]), ("fused_add_rms_norm", 2, widths):
        for shape in shapes:
            for tokens in TOKENS:
                label = f"{name} {'x'.join(map(str, shape))}, T={tokens}"
                inputs = partial(_inputs, tensors, tokens, *shape)
                yield against_compiled(label, inputs, getattr(ops, name), getattr(reference, name))
