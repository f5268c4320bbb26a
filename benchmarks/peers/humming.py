"""Humming with its own tile choice: indexed, as vLLM runs it on one rank, or grouped, as under expert parallelism."""

import functools
import json
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.peers import require
from benchmarks.peers.glue import combine
from benchmarks.peers.stacks import Stack, stacks
from benchmarks.peers.vllm_ops import global_routing, sort_pairs, vllm_ops
from nibblemoe.formats.activation import OAI_ALPHA, OAI_LIMIT
from nibblemoe.measure.inputs import Call, Weights
from nibblemoe.measure.shapes import Shape

SCHEMAS = {"nvfp4": {"quant_method": "modelopt", "quant_algo": "nvfp4"}, "mxfp4": {"quant_method": "mxfp4"}}
_GATE, _UP = f"fminf(a, {OAI_LIMIT}f)", f"fminf(fmaxf(b, -{OAI_LIMIT}f), {OAI_LIMIT}f)"
ACTIVATIONS = {  # CUDA expressions of the gate `a` and the up projection `b`
    "silu": "b * a / (1.f + expf(-a))",
    "swiglu_oai": f"({_UP} + 1.f) * {_GATE} / (1.f + expf(-{OAI_ALPHA}f * {_GATE}))",
}
LOCKS_PER_SM = 8


class Projection:
    """One stack of matrices in Humming's layout."""

    def __init__(self, stack: Stack, format: str, gemm_type: str, locks: torch.Tensor):
        from humming.forward import humming_forward, may_process_input
        from humming.schema import BaseWeightSchema
        from humming.transform import prepare_and_transform_humming_tensors

        experts, n, k = *stack.codes.shape[:2], 2 * stack.codes.shape[2]
        tensors = {"weight": stack.codes, "weight_scale": stack.scales}
        if format == "nvfp4":
            tensors["weight_scale_2"] = stack.global_scale
        if stack.bias is not None:
            tensors["bias"] = stack.bias
        stored = BaseWeightSchema.from_config(dict(SCHEMAS[format]))
        schema, tensors = stored.convert_humming(tensors, [n], [k], torch.bfloat16, experts)
        self.config, tensors = prepare_and_transform_humming_tensors(
            tensors,
            n,
            k,
            schema,
            num_experts=experts,
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            has_bias=stack.bias is not None,
            torch_dtype=torch.bfloat16,
        )
        self.gemm_type = gemm_type
        self.process_input = functools.partial(may_process_input, self.config)
        self._forward = functools.partial(
            humming_forward,
            self.config,
            **{name: tensors.get(name) for name in ("weight", "weight_scale", "weight_scale_2", "bias")},
            locks=locks,
            compute_config=json.dumps({"gemm_type": gemm_type}),
        )

    def tuned(self, pairs: int) -> tuple[Callable[..., torch.Tensor], int]:
        """The GEMM with Humming's tiles for this many local pairs, and the pairs in one tile."""
        from humming.tune import get_heuristics_config

        tuning = get_heuristics_config(self.config, pairs, gemm_type=self.gemm_type)
        gemm = functools.partial(self._forward, tuning_config=json.dumps(tuning), valid_shape_m=pairs)
        return gemm, tuning["block_shape"][0]


class _Humming:
    gemm_type: str

    def __init__(self, shape: Shape, weights: Weights):
        require("humming")
        self.shape = shape
        self.num_sms = torch.cuda.get_device_properties(weights.up.device).multi_processor_count
        locks = torch.zeros(LOCKS_PER_SM * self.num_sms, dtype=torch.int32, device=weights.up.device)
        self.up, self.down = (Projection(part, shape.format, self.gemm_type, locks) for part in stacks(shape, weights))

    def activate(self, x: torch.Tensor, **rows: Any) -> torch.Tensor:
        expression = ACTIVATIONS[self.shape.activation]
        return self.down.process_input(x, activation_type="binary_split", activation_impl=expression, **rows)[0]


class HummingIndexed(_Humming):
    gemm_type = "indexed"

    def bind(self, call: Call, ranks: int) -> Callable[[], torch.Tensor]:
        pairs, routing = call.ids.numel(), global_routing(call.ids, self.shape.experts, ranks)
        (up, up_block), (down, down_block) = (part.tuned(-(-pairs // ranks)) for part in (self.up, self.down))
        skips_remote_rows = ranks > 1 and pairs > 2 * self.num_sms

        def sort(block: int, local_rows: torch.Tensor | None = None) -> dict[str, torch.Tensor]:
            names = ("sorted_ids", "expert_ids", "num_tokens_padded")
            return dict(zip(names, sort_pairs(routing, block, local_rows), strict=True))

        def run() -> torch.Tensor:
            local_rows = call.ids.new_empty(pairs, 1) if skips_remote_rows else None
            up_blocks = sort(up_block, local_rows)
            down_blocks = up_blocks if down_block == up_block else sort(down_block)
            gate_up = up(call.x, **up_blocks, top_k=call.ids.shape[1])
            inner = self.activate(gate_up, layout="scatter" if skips_remote_rows else "normal", scatter_idx=local_rows)
            return combine(down(inner, **down_blocks, top_k=1), call.ids, call.weights)

        return run


class HummingGrouped(_Humming):
    gemm_type = "grouped_contiguous"

    def bind(self, call: Call, ranks: int) -> Callable[[], torch.Tensor]:
        ops, experts, (tokens, top_k) = vllm_ops(), self.shape.experts, call.ids.shape
        pairs, routing = tokens * top_k, global_routing(call.ids, experts, ranks)
        (up, _), (down, _) = (part.tuned(-(-pairs // ranks)) for part in (self.up, self.down))
        indices = torch.arange(pairs, dtype=torch.int32, device=call.ids.device).view(tokens, top_k)
        offsets = call.ids.new_empty(experts + 1, dtype=torch.int64)
        workspace = call.ids.new_empty(ops.moe_permute_sort_workspace_size(pairs, routing.experts), dtype=torch.int8)
        pair_to_row, *scratch = (torch.empty_like(indices) for _ in range(4))
        local_pairs = offsets[-1:]

        def run() -> torch.Tensor:
            sizes = routing.experts, experts
            ops.moe_prepare_scatter(
                routing.ids, indices, routing.expert_map, *sizes, offsets, pair_to_row, workspace, *scratch
            )
            rows = self.up.process_input(
                call.x, layout="scatter", scatter_idx=pair_to_row, num_valid_tokens=local_pairs
            )[0]
            inner = self.activate(up(rows, expert_layout=offsets), num_valid_tokens=local_pairs)
            slots, out = down(inner, expert_layout=offsets).view(tokens, top_k, -1), torch.empty_like(call.x)
            ops.moe_unpermute(slots, call.weights, pair_to_row.flatten(), offsets, top_k, out)
            return out

        return run
