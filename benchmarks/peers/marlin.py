"""vLLM's Marlin: sort, gate and up, activation, down times the routing weight, sum."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

from benchmarks.peers.glue import activate
from benchmarks.peers.stacks import Stack, round_up, stacks
from benchmarks.peers.vllm_ops import global_routing, sort_pairs, vllm_ops
from nibblemoe.formats.spec import join_nibbles, split_nibbles
from nibblemoe.measure.inputs import Call, Weights
from nibblemoe.measure.shapes import Shape

E2M1_TYPE_ID = 2 | 1 << 8 | 1 << 16 | 1 << 49  # vLLM's ScalarType: 2 exponent bits, 1 mantissa bit, signed, finite
BLOCKS_PER_SM = 4
PACKING_BYTES = 2**27  # of codes at a time


class Packed(NamedTuple):
    words: torch.Tensor
    bias: torch.Tensor | None
    scales: torch.Tensor
    global_scale: torch.Tensor | None


def padded_sizes(shape: Shape) -> tuple[int, int]:
    """The hidden and inner sizes to which vLLM pads a layer for Marlin's tiles."""
    if shape.format == "mxfp4":
        return round_up(shape.hidden, 256), round_up(shape.inner, 128)
    return shape.hidden, round_up(shape.inner, 128 if shape.hidden % 128 else 64)


def pack(stack: Stack, format: str) -> Packed:
    experts, n, k = *stack.codes.shape[:2], 2 * stack.codes.shape[2]

    def words(codes: torch.Tensor) -> torch.Tensor:
        tiles = split_nibbles(codes).view(-1, n // 64, 4, 2, 8, k // 16, 2, 4, 2)
        return join_nibbles(tiles.permute(0, 5, 1, 4, 7, 2, 8, 3, 6).reshape(len(codes), k // 16, -1)).view(torch.int32)

    def in_lane_order(scales: torch.Tensor) -> torch.Tensor:
        tiles = scales.transpose(1, 2).reshape(experts, -1, n // 64, 2, 2, 2, 8)
        return tiles.permute(0, 1, 2, 6, 3, 5, 4).reshape(experts, -1, n)

    packed = torch.cat([words(codes) for codes in stack.codes.split(max(1, PACKING_BYTES // (n * k // 2)))])
    bias = None if stack.bias is None else stack.bias.view(-1, 4, 4, 2).transpose(1, 2).reshape(experts, n)
    if format == "mxfp4":
        return Packed(packed, bias, in_lane_order(stack.scales).view(torch.float8_e8m0fnu), None)
    # Marlin keeps scale * 2^7 as unsigned E5M3, and moves its dequantiser's exponent bias into the global scale.
    e5m3 = ((stack.scales.view(torch.float8_e4m3fn).half() * 128).view(torch.int16) >> 7).to(torch.uint8)
    return Packed(packed, bias, in_lane_order(e5m3).view(torch.float8_e4m3fn), stack.global_scale * 2.0**119)


@functools.lru_cache(maxsize=1)
def _padded(x: torch.Tensor, hidden: int) -> torch.Tensor:
    """Calls that share their tokens share the padded ones too, and find them in L2 as other contenders do."""
    return functional.pad(x, (0, hidden - x.shape[1]))


class Marlin:
    def __init__(self, shape: Shape, weights: Weights):
        self.ops, self.shape = vllm_ops(), shape
        self.hidden, self.inner = padded = padded_sizes(shape)
        self.up, self.down = (pack(stack, shape.format) for stack in stacks(shape, weights, padded=padded))
        num_sms = torch.cuda.get_device_properties(weights.up.device).multi_processor_count
        self.locks = torch.zeros(BLOCKS_PER_SM * num_sms, dtype=torch.int32, device=weights.up.device)

    def bind(self, call: Call, ranks: int) -> Callable[[], torch.Tensor]:
        shape, ops = self.shape, self.ops
        x, (tokens, top_k) = _padded(call.x, self.hidden), call.ids.shape
        routing = global_routing(call.ids, shape.experts, ranks)
        local_ids, remote = (None, ()) if ranks == 1 else (call.ids, (routing.ids, routing.expert_map))
        per_expert = -(-tokens // ranks) * top_k / shape.experts
        block = next((size for size in (8, 16, 32, 48) if per_expert / size < 0.9), 64)

        def gemm(x: torch.Tensor, matrix: Packed, blocks: tuple[torch.Tensor, ...], n: int) -> torch.Tensor:
            is_down = matrix is self.down
            weights = (matrix.words, matrix.bias, matrix.scales, None, matrix.global_scale, None, self.locks)
            pairs = (*blocks, call.weights, block, 1 if is_down else top_k, is_down)
            problem = (E2M1_TYPE_ID, x.shape[0], n, x.shape[1])
            options = (
                False,
                True,
                False,
                -1,
                -1,
                -1,
            )  # no atomics, a float32 accumulator, no zero points, its own tiles
            return ops.moe_wna16_marlin_gemm(x, x.new_empty(tokens * top_k, n), *weights, *pairs, *problem, *options)

        def run() -> torch.Tensor:
            blocks = sort_pairs(routing, block)
            inner = activate(gemm(x, self.up, blocks, 2 * self.inner), shape.activation, local_ids)
            slots, out = gemm(inner, self.down, blocks, self.hidden), torch.empty_like(x)
            ops.moe_sum(slots.view(tokens, top_k, -1), out, *remote)
            return out if self.hidden == shape.hidden else out[:, : shape.hidden]

        return run
