"""Which releases of vLLM the plug-in accepts. It builds on vLLM's internals, whose changes can give wrong numbers."""

import dataclasses
import inspect
import os
import re
import warnings
from collections.abc import Iterator
from importlib import import_module
from pkgutil import resolve_name

from packaging.version import Version

from nibblemoe.integrations.vllm.settings import SWITCH, TESTED_VERSION

_MOE = "vllm.model_executor.layers.fused_moe"
# What the plug-in overrides or calls by position, and its parameters after `self`.
_SIGNATURES = {
    "FusedMoEMethodBase.__init__": "moe",
    "FusedMoEMethodBase.apply": "layer x topk_weights topk_ids shared_experts shared_experts_input",
    "FusedMoEMethodBase.apply_monolithic": "layer x router_logits input_ids",
    "FusedMoEMethodBase.get_fused_moe_quant_config": "layer",
    "FusedMoEMethodBase.maybe_roundup_sizes": (
        "hidden_size intermediate_size_per_partition act_dtype moe_parallel_config"
    ),
    "FusedMoEMethodBase.process_weights_after_loading": "layer",
    "FusedMoEMethodBase.uses_weight_scale_2_pattern": "",
    "RoutedExperts.weight_loader": "param loaded_weight weight_name shard_id expert_id return_success",
}
# The settings that may say what an expert computes. One that the plug-in does not know would be ignored.
_OF_THE_FUNCTION = re.compile("glu|activ|limit|clamp|alpha|beta|bias|scal|weight|norm")
_KNOWN_SETTINGS = {
    *("activation", "activation_situ_beta", "activation_situ_linear_beta", "has_bias", "qat_activation_key"),
    *("swiglu_limit", "swiglu_alpha", "swiglu_beta", "apply_router_weight_on_input"),
    *("renormalize", "routed_scaling_factor", "e_score_correction_bias"),  # which vLLM's router applies
}


def check_version(version: str) -> None:
    """A later one passes with a warning if the interface is as it was."""
    given, tested = Version(Version(version).public), Version(TESTED_VERSION)  # less the build, as in +cu129
    if given == tested:
        return
    untested = f"nibblemoe's plug-in was tested with vLLM {tested}, and this is vLLM {version}"
    if os.environ.get(SWITCH) != "force" and (
        faults := ["It is older"] if given < tested else list(interface_faults())
    ):
        raise RuntimeError(
            f"{untested}. {'. '.join(faults)}. Install vllm=={tested}, unset {SWITCH} to use vLLM's own kernels, "
            f"or set {SWITCH}=force to try this version."
        )
    warnings.warn(f"{untested}: compare its output with vLLM's own before you rely on it", stacklevel=2)


def interface_faults() -> Iterator[str]:
    try:
        import_module("nibblemoe.integrations.vllm.configs")  # and with it every name that the plug-in takes from vLLM
        found = {name: _parameters(name) for name in _SIGNATURES}
        fields = dataclasses.fields(resolve_name(f"{_MOE}.config:FusedMoEConfig"))
        named = {*(field.name for field in fields), *_parameters("RoutedExperts.__init__")}
    except (ImportError, AttributeError, ValueError) as error:
        yield f"It lacks what the plug-in builds on: {error}"
        return
    for name, expected in _SIGNATURES.items():
        if found[name] != expected.split():
            yield f"Its {name} takes ({', '.join(found[name])})"
    if unwritten := resolve_name("nibblemoe.integrations.vllm.method:NibblemoeMethod").__abstractmethods__:
        yield f"Its methods must have {', '.join(sorted(unwritten))}"
    if unknown := set(filter(_OF_THE_FUNCTION.search, named)) - _KNOWN_SETTINGS:
        yield f"Its experts have settings that the plug-in would ignore: {', '.join(sorted(unknown))}"
    if gone := _KNOWN_SETTINGS - named:
        yield f"Its experts no longer have {', '.join(sorted(gone))}"


def _parameters(name: str) -> list[str]:
    return list(inspect.signature(resolve_name(f"{_MOE}:{name}")).parameters)[1:]
