"""The 16-bit MoE, from router logits to output, against one built on `torch._grouped_mm`."""

from collections.abc import Callable, Iterator
from functools import partial
from weakref import WeakValueDictionary

import torch

from benchmarks.ops.harness import Row, compiled, normal
from benchmarks.peers.grouped_mm import grouped_mm_experts
from nibblemoe import ops, reference
from nibblemoe.measure.inputs import Call
from nibblemoe.measure.shapes import SHAPES, Shape

MODELS = ("qwen3.5-35b", "qwen3-30b", "deepseek-v4-pro", "mixtral-8x7b")
TOKENS = (1, 16, 256, 1024, 4096, 8192)
_stacks: WeakValueDictionary[tuple[int, ...], torch.Tensor] = WeakValueDictionary()


def _route(logits: torch.Tensor, top_k: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    top, ids = logits.topk(top_k)
    return ids, top.softmax(1), ids.flatten().short()


def grouped_mm_moe(
    x: torch.Tensor,
    logits: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    top_k: int,
    route: Callable = _route,
) -> torch.Tensor:
    """PyTorch's routing, and then the layer benchmark's bf16 peer."""
    ids, weights, keys = route(logits, top_k)
    return grouped_mm_experts(Call(x, ids, weights), keys, gate_up.mT, down.mT)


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
            functions = ops.fused_moe, partial(grouped_mm_moe, route=compiled(_route)), reference.fused_moe
            yield Row(name, inputs, *functions, "torch._grouped_mm", check_baseline=True)
