"""A cheap summary of all that a captured step assumes of a model, taken on each call to see that it still holds."""

import os
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from nibblemoe.generation.graph import NotCapturable
from nibblemoe.kernels.cpu.choice import SWITCH

_NUMBERS = frozenset([int, float, bool, str, type(None), torch.dtype])


def signature(model: Any) -> list[Any]:
    """Its classes and their code, settings, and where its tensors lie. Their values may change: none is copied.

    Raises:
        NotCapturable: Python would have to run in each step.
    """
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        raise NotCapturable("a global forward hook is registered")
    if torch.is_autocast_enabled(model.device.type):
        raise NotCapturable("autocast is on")
    found: list[Any] = [repr(vars(model.config.get_text_config())), os.environ.get(SWITCH)]
    pending: list[nn.Module] = [model]
    while pending:
        state = vars(module := pending.pop())
        hooked = state["_forward_pre_hooks"] or (state["_forward_hooks"] and _has_hooks(state["_forward_hooks"]))
        if hooked or "forward" in state or _trains(module):
            raise NotCapturable(_cause(model, module))
        found += type(module), type(module).forward
        found += [value for value in state.values() if type(value) in _NUMBERS]
        if "_active_adapter" in state:  # one of PEFT's layers
            found.append(repr([state.get(name) for name in ("_active_adapter", "scaling", "merged_adapters")]))
        for tensor in (*state["_parameters"].values(), *state["_buffers"].values()):
            found += (None,) if tensor is None else (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        pending += [child for child in state["_modules"].values() if child is not None]
    return found


def _trains(module: nn.Module) -> bool:
    """Our own layers compute the same in either mode."""
    return module.training and not type(module).__module__.startswith("nibblemoe.layers")


def _has_hooks(hooks: dict[int, Any]) -> bool:
    """transformers leaves idle hooks of its own behind, once it has been asked for hidden states."""
    return any(not getattr(hook, "__module__", "").startswith("transformers.utils.") for hook in hooks.values())


def _cause(model: nn.Module, module: nn.Module) -> str:
    name = next(name for name, each in model.named_modules() if each is module) or "the model"
    if _trains(module):
        return f"{name} is in training mode"
    return f"{name} has a forward of its own" if "forward" in vars(module) else f"{name} has a hook"
