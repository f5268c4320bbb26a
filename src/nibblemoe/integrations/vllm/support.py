"""What the plug-in refuses, before any weight is read, and vLLM's activations in nibblemoe's terms."""

from collections.abc import Iterator
from typing import Any

import torch

from nibblemoe.integrations.vllm import settings
from nibblemoe.kernels.spec import MAX_TOP_K
from nibblemoe.kernels.tuning.device import gpu_of
from nibblemoe.layers.checks import MAX_EXPERTS

_PLAIN_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2")
_PLAIN_EXCHANGE = "allgather_reducescatter"  # the one that vLLM runs around any method; others need its own kernels
_PROCESSED_FORMATS = ("sharded_state", "runai_streamer_sharded", "tensorizer", "ipc_cache")


def refusal(layer_name: str, *reasons: str) -> NotImplementedError:
    return NotImplementedError(
        f"nibblemoe cannot run {layer_name}: {'; '.join(reasons)}. Unset {settings.SWITCH} to use vLLM's own kernels."
    )


def activation_options(moe: Any) -> dict[str, Any] | None:
    """Keywords for `Fp4Experts`, or None if it has no such activation. `moe` is a FusedMoEConfig."""
    name, limit, alpha, beta = moe.activation.value, moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta
    # Both are (up + beta) * gate * sigmoid(alpha * gate), but only the first defaults to gpt-oss's numbers.
    if name == "swigluoai" and beta in (None, 1):
        return {"activation": "swiglu_oai", "limit": limit, "alpha": alpha}
    if name == "swigluoai_uninterleave" and beta == 1 and limit is not None:
        return {"activation": "swiglu_oai", "limit": limit, "alpha": 1.0 if alpha is None else alpha}
    if alpha not in (None, 1) or beta:
        return None
    if name == "swiglustep":
        return {"activation": "swiglu_step", "limit": limit}
    if name == "situ" and limit is None and moe.activation_situ_beta is not None:
        cap = max(moe.activation_situ_linear_beta or 0, 0)  # to vLLM, one that is not positive is none
        return {"activation": "situ", "limit": cap or None, "alpha": moe.activation_situ_beta}
    plain = name.removesuffix("_no_mul")
    if plain in _PLAIN_ACTIVATIONS and (limit is None or name == "silu"):
        return {"activation": plain, "limit": limit}
    return None


def check_supported(layer: Any, stock: Any, config: Any) -> None:
    """`stock` is the method that vLLM would have given to `layer`, and `config` its VllmConfig."""
    reasons = [*_of_the_model(layer, stock), *_of_the_ranks(layer.moe_config, stock), *_of_the_engine(layer, config)]
    if reasons:
        raise refusal(layer.layer_name, *reasons)


def _of_the_model(layer: Any, stock: Any) -> Iterator[str]:
    moe = layer.moe_config
    if activation_options(moe) is None:
        numbers = {"limit": moe.swiglu_limit, "alpha": moe.swiglu_alpha, "beta": moe.swiglu_beta}
        given = "".join(f", {name} {value:g}" for name, value in numbers.items() if value is not None)
        yield f"it has no kernel for the activation {moe.activation.value}{given}"
    if moe.experts_per_token > MAX_TOP_K:
        yield f"a token has {moe.experts_per_token} experts, and the limit is {MAX_TOP_K}"
    if moe.num_local_experts > MAX_EXPERTS:
        yield f"this rank has {moe.num_local_experts} experts, and the limit is {MAX_EXPERTS}"
    if moe.has_bias and not hasattr(stock, "weight_dtype"):  # only the methods that load biases have it
        yield "the experts have biases, which vLLM does not load from this dialect"
    if layer.expert_map_manager.num_fused_shared_experts:
        yield "shared experts are fused with the routed ones"


def _of_the_ranks(moe: Any, stock: Any) -> Iterator[str]:
    ranks = moe.moe_parallel_config
    exchanges = ranks.dp_size > 1 or ranks.is_sequence_parallel
    if exchanges and ranks.all2all_backend != _PLAIN_EXCHANGE:
        yield f"the all-to-all backend is {ranks.all2all_backend} (pass --all2all-backend {_PLAIN_EXCHANGE})"
    if exchanges and moe.has_hash_routing:
        yield "it routes by token id, and vLLM's plain exchange between ranks does not carry token ids"
    if ranks.use_ep and ranks.pcp_size > 1:
        yield "prefill context parallelism is combined with expert parallelism"
    if ranks.enable_eplb:
        yield "the load balancer (--enable-eplb) moves experts between ranks, and packed experts cannot move"
    if getattr(stock, "weight_dtype", None) == "gpt_oss_mxfp4" and moe.num_experts % ranks.ep_size:
        yield f"vLLM's loader for gpt-oss cannot share {moe.num_experts} experts among {ranks.ep_size} ranks"


def _of_the_engine(layer: Any, config: Any) -> Iterator[str]:
    moe, offload = layer.moe_config, config.offload_config
    if moe.moe_backend != "auto":
        yield f"--moe-backend asks for {moe.moe_backend}"
    if moe.is_lora_enabled:
        yield "LoRA (--enable-lora) works inside vLLM's own kernels"
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        yield "weights are offloaded to the CPU, and packed experts stay on their device"
    if (stored_as := config.load_config.load_format) in _PROCESSED_FORMATS:
        yield f"--load-format {stored_as} holds weights as vLLM's own kernels want them"
    if config.weight_transfer_config is not None:
        yield "weight transfer is configured, and packed experts cannot be reloaded"
    if (device := torch.device(moe.device)).type != "cpu":
        try:
            gpu_of(device)
        except RuntimeError as error:
            yield str(error)
