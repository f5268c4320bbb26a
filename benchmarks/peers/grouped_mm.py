"""No quantisation: the same weights as bfloat16, through `torch._grouped_mm`."""

from collections.abc import Callable

import torch

from benchmarks.peers.glue import activate, combine
from benchmarks.peers.stacks import Stack, stacks
from nibblemoe import Fp4Tensor
from nibblemoe.formats.spec import format_named
from nibblemoe.measure.inputs import Call, Weights
from nibblemoe.measure.shapes import Shape

DECODING_WEIGHTS = 2**27  # at a time


def dense(stack: Stack, format: str) -> torch.Tensor:
    """bfloat16 [E, K, N], with K contiguous."""
    weight = Fp4Tensor(stack.codes, stack.scales.view(format_named(format).scale_dtype), stack.global_scale)
    out = torch.empty(weight.shape, dtype=torch.bfloat16, device=weight.device)
    step = max(1, DECODING_WEIGHTS // out[0].numel())
    for start in range(0, len(out), step):
        out[start : start + step] = weight[start : start + step].dequantize()
    return out.transpose(1, 2)


class GroupedMm:
    def __init__(self, shape: Shape, weights: Weights):
        self.shape = shape
        up, down = stacks(shape, weights)
        self.up, self.down = dense(up, shape.format), dense(down, shape.format)
        self.up_bias, self.down_bias = up.bias, down.bias

    def bind(self, call: Call, ranks: int) -> Callable[[], torch.Tensor]:
        shape, device = self.shape, call.x.device
        keys = call.ids.where(call.ids >= 0, shape.experts).flatten().short()  # remote pairs sort last
        bounds = torch.arange(1, shape.experts + 1, dtype=torch.int16, device=device)
        pairs = torch.arange(len(keys), device=device)

        def run() -> torch.Tensor:
            sorted_keys, row_to_pair = keys.sort()
            ends = torch.searchsorted(sorted_keys, bounds, out_int32=True)
            experts = call.ids.flatten()[row_to_pair] if shape.biases or ranks > 1 else None
            gate_up = torch._grouped_mm(call.x.index_select(0, row_to_pair // shape.top_k), self.up, ends)
            rows = torch._grouped_mm(activate(gate_up, shape.activation, experts, self.up_bias), self.down, ends)
            pair_to_row = torch.empty_like(pairs).scatter_(0, row_to_pair, pairs)
            return combine(rows, call.ids, call.weights, pair_to_row, self.down_bias)

        return run
