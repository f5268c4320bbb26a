"""Shows PEFT a model's packed experts as the parameters that they were, and tells it which layer to put around them."""

from __future__ import annotations

from typing import Any

from peft import LoraConfig
from torch import nn
from transformers.loss.loss_utils import ForCausalLMLoss

from nibblemoe.checkpoint.adapter.settings import PLAIN_STARTS
from nibblemoe.integrations.transformers import _private
from nibblemoe.integrations.transformers.experts import RoutedExperts
from nibblemoe.integrations.transformers.linears import QuantizedLinear
from nibblemoe.integrations.transformers.lora.loss import causal_loss
from nibblemoe.integrations.transformers.lora.wrapper import ParamWrapper
from nibblemoe.layers.module import PackedModule


def prepare(model: Any, config: LoraConfig) -> LoraConfig:
    if not isinstance(config, LoraConfig):
        raise TypeError(f"config must be a peft.LoraConfig, got {type(config).__name__}")
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    if not (experts := [module for module in modules if isinstance(module, RoutedExperts)]):
        raise TypeError(f"model must be one that load_model returned, got {type(model).__name__}")
    if any(module.stacking is None for module in experts):
        raise ValueError("this model was pickled by a release without adapters: save it, and open that with load_model")
    if config.init_lora_weights not in PLAIN_STARTS:
        raise ValueError(f"init_lora_weights={config.init_lora_weights!r} changes the base weights, which are frozen")
    frozen = (module for module in modules if isinstance(module, RoutedExperts | QuantizedLinear))
    if config.bias != "none" and any(name.endswith("bias") for each in frozen for name, _ in each.named_buffers()):
        raise ValueError(f"bias={config.bias!r} would train the biases of quantised layers, which are frozen")
    for holder in experts:
        holder.show_parameters(model.dtype)
    for module in modules:
        if isinstance(module, PackedModule) and _to_host not in module._state_dict_hooks.values():
            module.register_state_dict_post_hook(_to_host)
    if model.loss_function is ForCausalLMLoss:
        model.loss_function = causal_loss
    _private.register_lora_layer(config, RoutedExperts, ParamWrapper)
    return config


def _to_host(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """PEFT takes the whole state dict to save or load an adapter, which on a GPU is a second copy of the weights."""
    state.update({key: value.cpu() for key, value in state.items() if key.startswith(prefix) and value.is_cuda})
