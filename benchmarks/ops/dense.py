"""The 16-bit MoE, from router logits to output, against one built on `torch._grouped_mm`."""

from collections.abc import Iterator
from functools import partial
from weakref import WeakValueDictionary

import torch
from torch.nn import functional

from benchmarks.ops.harness import Row, compiled, normal
from nibblemoe import ops, reference
from nibblemoe.measure.shapes import SHAPES, Shape

MODELS = ("qwen3.5-35b", "qwen3-30b", "deepseek-v4-pro", "mixtral-8x7b")
TOKENS = (1, 16, 256, 1024, 4096, 8192)
_stacks: WeakValueDictionary[tuple[int, ...], torch.Tensor] = WeakValueDictionary()


def grouped_mm_moe(
    x: torch.Tensor, logits: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor, top_k: int
) -> torch.Tensor:
    """Under `torch.compile`, which fuses the steps around the two products."""
    top, ids = logits.topk(top_k)
    experts, row_to_pair = ids.flatten().short().sort()
    ends = torch.searchsorted(
        experts, torch.arange(1, len(down) + 1, dtype=torch.int16, device=x.device), out_int32=True
    )
    gate, up = torch._grouped_mm(x[row_to_pair // top_k], gate_up.mT, ends).chunk(2, 1)
    rows = torch._grouped_mm(functional.silu(gate) * up, down.mT, ends)
    pair_to_row = torch.empty_like(row_to_pair).scatter_(0, row_to_pair, torch.arange(len(rows), device=x.device))
    return (rows[pair_to_row.view(ids.shape)] * top.softmax(1)[:, :, None]).sum(1).to(x.dtype)


def _stack(*shape: int) -> torch.Tensor:
    """One serves all the calls of a row. It is many times the size of L2, and each call has its own routing."""
    if (stack := _stacks.get(shape)) is None:
        stack = _stacks[shape] = normal(*shape).mul_(shape[-1] ** -0.5)
    return stack


def _inputs(shape: Shape, tokens: int) -> list[torch.Tensor | int]:
    logits = normal(tokens, shape.experts, dtype=torch.float32)
    stacks = _stack(shape.experts, 2 * shape.inner, shape.hidden), _stack(shape.experts, shape.hidden, shape.inner)
    return [normal(tokens, shape.hidden), logits, *stacks, shape.top_k]


def rows() -> Iterator[Row]:
    for model in MODELS:
        for tokens in TOKENS:
            name, inputs = f"fused_moe {model}, T={tokens}", partial(_inputs, SHAPES[model], tokens)
            functions = ops.fused_moe, compiled(grouped_mm_moe), reference.fused_moe
            yield Row(name, inputs, *functions, "torch._grouped_mm", check_baseline=True)
