"""No quantisation: bfloat16 experts through `torch._grouped_mm`. It is also the baseline of `ops.fused_moe`."""

from collections.abc import Callable
from functools import cache, partial

import torch

from benchmarks.peers.glue import activate, combine
from benchmarks.peers.stacks import Stack, stacks
from nibblemoe import Fp4Tensor
from nibblemoe.formats.spec import format_named
from nibblemoe.measure.inputs import Call, Weights
from nibblemoe.measure.shapes import Shape

DEQUANTIZED_WEIGHTS = 2**27  # at a time


def dequantized(stack: Stack, format: str) -> torch.Tensor:
    """bfloat16 [E, K, N], with K contiguous."""
    weight = Fp4Tensor(stack.codes, stack.scales.view(format_named(format).scale_dtype), stack.global_scale)
    out = torch.empty(weight.shape, dtype=torch.bfloat16, device=weight.device)
    step = max(1, DEQUANTIZED_WEIGHTS // out[0].numel())
    for start in range(0, len(out), step):
        out[start : start + step] = weight[start : start + step].dequantize()
    return out.transpose(1, 2)


@cache
def _counting(start: int, count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Made by the first call, so that no timed one pays for it."""
    return torch.arange(start, start + count, dtype=dtype, device=device)


def grouped_mm_experts(
    call: Call,
    keys: torch.Tensor,
    up: torch.Tensor,
    down: torch.Tensor,
    activation: str = "silu",
    up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    ranks: int = 1,
) -> torch.Tensor:
    """`up` is [E, H, 2I] and `down` [E, I, H]. `keys` are the pairs' experts as int16, with E for a remote one."""
    sorted_keys, row_to_pair = keys.sort()
    ends = torch.searchsorted(sorted_keys, _counting(1, len(up), keys.dtype, keys.device), out_int32=True)
    experts = call.ids.flatten()[row_to_pair] if up_bias is not None or ranks > 1 else None
    gate_up = torch._grouped_mm(call.x.index_select(0, row_to_pair // call.ids.shape[1]), up, ends)
    rows = torch._grouped_mm(activate(gate_up, activation, experts, up_bias), down, ends)
    pairs = _counting(0, len(keys), row_to_pair.dtype, keys.device)
    return combine(rows, call.ids, call.weights, torch.empty_like(pairs).scatter_(0, row_to_pair, pairs), down_bias)


class GroupedMm:
    def __init__(self, shape: Shape, weights: Weights):
        self.shape = shape
        up, down = stacks(shape, weights)
        self.up, self.down = dequantized(up, shape.format), dequantized(down, shape.format)
        self.up_bias, self.down_bias = up.bias, down.bias

    def bind(self, call: Call, ranks: int) -> Callable[[], torch.Tensor]:
        keys = call.ids.where(call.ids >= 0, self.shape.experts).flatten().short()
        layer = self.up, self.down, self.shape.activation, self.up_bias, self.down_bias
        return partial(grouped_mm_experts, call, keys, *layer, ranks)
