"""The method that takes the place of vLLM's own for one layer of routed experts.

vLLM's method still creates the parameters and vLLM's loader fills them, so names, shards and expert placement are all
vLLM's. They are then packed into an `Fp4Experts` and freed. Shared experts, collectives and any but the
plainest routing stay with vLLM.
"""

from __future__ import annotations

from functools import wraps
from types import MethodType
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_mxfp4,
    compressed_tensors_moe_w4a4_nvfp4,
)
from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4FusedMoE
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4MoEMethod, Mxfp4MoEMethod
from vllm.utils.math_utils import round_up

from nibblemoe.checkpoint import schemes
from nibblemoe.checkpoint.errors import blaming
from nibblemoe.integrations.vllm import routing, settings, support, weights
from nibblemoe.integrations.vllm.local import LocalExperts
from nibblemoe.layers import Fp4Experts

logger = init_logger("vllm.nibblemoe")  # vLLM prints only the loggers under its own name


class NibblemoeMethod(FusedMoEMethodBase):
    def __init__(self, stock: FusedMoEMethodBase, scheme: schemes.Fp4Scheme, layer: RoutedExperts):
        super().__init__(layer.moe_config)
        support.check_supported(layer, stock, get_current_vllm_config())
        self.stock = stock
        self.scheme = scheme
        self._routes = routing.is_plain(layer, get_current_vllm_config())
        self.weight_dtype = getattr(stock, "weight_dtype", "")  # gpt-oss's loader reads it

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, act_dtype: torch.dtype, moe_parallel_config: Any
    ) -> tuple[int, int]:
        """Tensor-parallel shards must be whole blocks. Where they are not, the last ones end in zeros."""
        inner = round_up(intermediate_size_per_partition, self.scheme.format.block)
        if inner != intermediate_size_per_partition:
            self.moe.tp_shard_with_padding = True  # the loader then cuts at multiples of `inner`
        return hidden_size, inner

    def create_weights(self, layer: RoutedExperts, **sizes_and_attributes: Any) -> None:
        self.stock.create_weights(layer=layer, **sizes_and_attributes)
        self._loaded(layer).mark()

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        if hasattr(layer, "nibblemoe"):
            layer.nibblemoe.validate_weight_reload()
        moe, loaded, expert_ids = self.moe, self._loaded(layer), _expert_ids(layer)
        experts = None
        if expert_ids and moe.tp_rank * moe.intermediate_size_per_partition < moe.intermediate_size:
            loaded.check_complete(expert_ids)
            experts = self._pack(layer, loaded, expert_ids)
            # vLLM's own warm-up would leave some sizes of batch to compile while it serves.
            experts.warmup(moe.max_num_tokens * moe.dp_size * moe.pcp_size, moe.experts_per_token, dtype=moe.in_dtype)
        layer.nibblemoe = LocalExperts(layer.layer_name, experts, expert_ids)
        loaded.release()
        logger.info_once("nibblemoe runs the routed experts: %s.", repr(experts or "none on this rank"))

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """It describes a layer to vLLM's own kernels."""

    def apply(
        self,
        layer: RoutedExperts,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        """This rank's part of the routed sum. The caller runs the shared experts, and adds up the ranks."""
        return layer.nibblemoe(x, topk_ids, topk_weights)

    @property
    def is_monolithic(self) -> bool:
        """vLLM's word for a method that takes the router's logits."""
        return self._routes

    def apply_monolithic(
        self, layer: RoutedExperts, x: torch.Tensor, router_logits: torch.Tensor, input_ids: torch.Tensor | None = None
    ) -> torch.Tensor:
        return layer.nibblemoe(x, *routing.route(router_logits, self.moe.experts_per_token))

    def _loaded(self, layer: RoutedExperts) -> weights.LoadedWeights:
        interleaved = self.moe.activation.value == "swigluoai"
        return weights.LoadedWeights(layer, self.scheme, self.moe.is_act_and_mul, interleaved)

    def _pack(self, layer: RoutedExperts, loaded: weights.LoadedWeights, expert_ids: list[int]) -> Fp4Experts:
        share = f" (counting this rank's experts, from expert {expert_ids[0]})" if self.moe.use_ep else ""
        with blaming(layer.layer_name + share, ValueError):
            return Fp4Experts(
                **loaded.arguments(),
                **(support.activation_options(self.moe) or {}),
                weight_on_input=layer.apply_router_weight_on_input,
                precision=settings.precision(),
                batch_invariant=envs.VLLM_BATCH_INVARIANT,
                total_experts=self.moe.num_experts,
            )


class NibblemoeModelOptMethod(NibblemoeMethod):
    """vLLM's loader takes ModelOpt's tensors only for a method with "ModelOpt" in its name."""

    def uses_weight_scale_2_pattern(self) -> bool:
        return True

    def create_weights(self, layer: RoutedExperts, **sizes_and_attributes: Any) -> None:
        super().create_weights(layer, **sizes_and_attributes | {"weight_loader": MethodType(_load_unstacked, layer)})


@wraps(RoutedExperts.weight_loader, assigned=())  # model files read an attribute of it
def _load_unstacked(
    layer: RoutedExperts,
    param: torch.Tensor,
    loaded_weight: torch.Tensor,
    weight_name: str,
    shard_id: str,
    expert_id: int,
    return_success: bool = False,
) -> bool | None:
    """The layer's own loader, given Llama-4's block scales one matrix at a time.

    They come as one tensor for all experts, gate rows above up rows. Given that whole, the loader cuts it in other
    places than the codes, so that tensor-parallel ranks get each other's scales.
    """
    moe = layer.moe_config
    shards, rows = (("w2",), moe.hidden_dim) if shard_id == "w2" else (("w1", "w3"), 2 * moe.intermediate_size)
    if not weight_name.endswith("_weight_scale") or loaded_weight.shape[:-1] != (moe.num_experts, rows):
        return layer.weight_loader(param, loaded_weight, weight_name, shard_id, expert_id, return_success)
    for expert, scales in enumerate(loaded_weight):
        for shard, part in zip(shards, scales.chunk(len(shards)), strict=True):
            layer.weight_loader(param, part, weight_name, shard, expert)
    return return_success or None


# By the names that each method gives its parameters, which for gpt-oss and DeepSeek-V4 are not those in the files.
_SCHEMES = {
    ModelOptNvFp4FusedMoE: schemes.MODELOPT_NVFP4,
    compressed_tensors_moe_w4a4_nvfp4.CompressedTensorsW4A4Nvfp4MoEMethod: schemes.CT_NVFP4,
    compressed_tensors_moe_w4a4_mxfp4.CompressedTensorsW4A4Mxfp4MoEMethod: schemes.CT_MXFP4,
    GptOssMxfp4MoEMethod: schemes.MODELOPT_MXFP4,
    Mxfp4MoEMethod: schemes.MODELOPT_MXFP4,
}


def method_in_place_of(stock: object, layer: RoutedExperts) -> NibblemoeMethod | None:
    """None if `stock`, the method that vLLM chose for the layer, is not for FP4 weights."""
    for kind, scheme in _SCHEMES.items():
        if isinstance(stock, kind):
            method = NibblemoeModelOptMethod if kind is ModelOptNvFp4FusedMoE else NibblemoeMethod
            return method(stock, scheme, layer)
    return None


def _expert_ids(layer: RoutedExperts) -> list[int]:
    """The global id of the expert in each of this rank's slots."""
    if layer.expert_map is None:
        return list(range(layer.local_num_experts))
    by_slot = {slot: expert for expert, slot in enumerate(layer.expert_map.tolist())}
    return [by_slot[slot] for slot in range(layer.local_num_experts)]
