"""The commonest router, softmax and top-k, on our kernel. It is quicker than vLLM's, and the experts overlap it."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.config import RoutingMethodType
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask

from nibblemoe import ops
from nibblemoe.ops.library import gpu_kernels


def is_plain(layer: RoutedExperts, config: VllmConfig) -> bool:
    """Whether the layer's router does no more than that, and nothing else needs to see its choice."""
    moe = layer.moe_config
    others = (
        layer.custom_routing_function, layer.use_grouped_topk, layer.e_score_correction_bias is not None,
        layer.routed_scaling_factor != 1, moe.has_hash_routing, moe.require_decomposed_backend, moe.dp_size > 1,
        moe.pcp_size > 1, config.aux_output_config.enable_return_routed_experts,
    )  # fmt: skip
    return moe.routing_method == RoutingMethodType.RenormalizeNaive and not any(others)


def route(logits: torch.Tensor, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Ids and weights. The rows that vLLM marks as padding get the id -1."""
    padding: Any = get_moe_padding_mask(len(logits))
    if not logits.is_cuda or not len(logits):
        ids, weights = ops.route(logits, top_k)
        return ids if padding is None else ids.masked_fill(padding[:, None], -1), weights
    ids, weights = (logits.new_empty((len(logits), top_k), dtype=dtype) for dtype in (torch.int32, torch.float32))
    rule = "softmax", True, 1, 1, 1.0, None if padding is None else padding.view(torch.uint8)
    launch, rows = gpu_kernels("runtime.launch"), gpu_kernels("runtime.strides").as_rows(logits)
    with launch.chained():
        launch.run(gpu_kernels("moe.routing").schedule, rows, None, None, ids, weights, *rule)
    return ids, weights
