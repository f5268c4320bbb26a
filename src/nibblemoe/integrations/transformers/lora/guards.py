"""PEFT only warns of a target that it does not find, and of a tensor that it has no place for. Here both are errors."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from typing import Any

from torch import nn

from nibblemoe.checkpoint.adapter.settings import matches
from nibblemoe.checkpoint.errors import likewise
from nibblemoe.integrations.transformers.experts import STACKS, RoutedExperts
from nibblemoe.integrations.transformers.linears import QuantizedLinear

REMEDY = "use nibblemoe.load_model(..., adapter=FOLDER), or give PEFT the config that nibblemoe.prepare_lora returns"


def is_wrapper(module: nn.Module) -> bool:
    """Whether it is one of PEFT's, or ours."""
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def wraps_experts(module: nn.Module | None) -> bool:
    return getattr(module, "takes_packed_experts", False)


def wraps_linear(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear")


def has_adapter(model: nn.Module) -> bool:
    return any(map(is_wrapper, model.modules()))


def expert_targets(model: nn.Module, names: Collection[str]) -> dict[str, RoutedExperts]:
    """The experts' parameters, as the 16-bit model has them, that match any of these `target_parameters`."""
    found = {}
    for path, module in model.named_modules():
        if isinstance(module, RoutedExperts):
            parameters = module.stacking.parameters if module.stacking else STACKS
            for parameter in chain(parameters, (f"{each}_bias" for each in parameters)):
                name = f"{path.replace('.base_layer', '')}.{parameter}"
                if matches(name, names):
                    found[name] = module
    return found


def check_injected(model: nn.Module, configs: Mapping[str, Any]) -> None:
    """For when PEFT has wrapped what it could."""
    for path, module in model.named_modules():
        if ".modules_to_save." in path and isinstance(module, QuantizedLinear | RoutedExperts):
            raise ValueError(f"{path.partition('.modules_to_save.')[0]} is in modules_to_save, and is quantised")
    for config in configs.values():
        names = getattr(config, "target_parameters", None) or ()
        for path, module in model.named_modules():
            if isinstance(module, QuantizedLinear) and matches(f"{path}.weight", names):
                raise ValueError(f"{path} is quantised and has no parameter: name it in target_modules")
        for name in expert_targets(model, names):
            if name.endswith("_bias"):
                raise ValueError(f"the adapter targets {name}, and the biases of packed experts stay frozen")
            if not wraps_experts(model.get_submodule(name.rpartition(".")[0])):
                raise ValueError(
                    f"the adapter targets {name}, which is packed, and PEFT alone would leave it out. Load the model "
                    f"again, and {REMEDY}"
                )


def unplaced(model: nn.Module, keys: Iterable[str], prefix: str) -> list[str]:
    """An error message, if the model has no place for some of an adapter's tensors."""
    given = [key.removeprefix(prefix) for key in keys if ".lora_" in key and key.startswith(prefix)]
    tensors = chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
    if given and (lost := sorted(set(given).difference(name for name, _ in tensors))):
        return [f"the model has no place for the adapter's {lost[0]}{likewise(lost)}; {REMEDY}"]
    return []
