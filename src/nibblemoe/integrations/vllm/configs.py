"""Subclasses of vLLM's quantization configs that give FP4 routed experts to nibblemoe, and change nothing else.

They take the names of the configs that they extend, because vLLM's model files compare against those names.
"""

import os
from functools import partial
from typing import Any

from torch import nn
from vllm import envs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization import (
    QuantizationConfig,
    get_quantization_config,
    register_quantization_config,
)
from vllm.model_executor.layers.quantization.online.requantization import (
    is_requantization_source,
    skip_checkpoint_backend_selection,
)

from nibblemoe.integrations.vllm import settings
from nibblemoe.integrations.vllm.method import logger, method_in_place_of


class _TakesExperts(QuantizationConfig):
    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if not isinstance(layer, RoutedExperts):
            return super().get_quant_method(layer, prefix)
        if is_requantization_source():
            logger.warning_once("nibblemoe leaves to vLLM the routed experts that vLLM was told to quantize again.")
            return super().get_quant_method(layer, prefix)
        # vLLM's own rules say what this layer holds. It must not look for a kernel yet: it may have none that fits.
        with skip_checkpoint_backend_selection():
            stock = super().get_quant_method(layer, prefix)
        if method := method_in_place_of(stock, layer):
            return method
        logger.warning("nibblemoe leaves %s to vLLM: it is not in an FP4 dialect that the plug-in reads.", prefix)
        return super().get_quant_method(layer, prefix)


def _extended(name: str) -> type:
    stock = get_quantization_config(name)
    extended = type(f"Nibblemoe{stock.__name__}", (_TakesExperts, stock), {"__module__": __name__})
    globals()[extended.__name__] = extended  # where pickle looks for it, when a config travels to a worker
    return extended


CONFIGS = {
    name: _extended(name)
    for name in ("modelopt_fp4", "modelopt_mixed", "compressed-tensors", "gpt_oss_mxfp4", "deepseek_v4_fp8")
}


def install() -> None:
    for name, config in CONFIGS.items():
        register_quantization_config(name)(config)
    # vLLM copies these variables to Ray's workers, and keys its compiled graphs by them. A graph that was compiled for
    # its own kernels may pad the hidden size, and so cannot serve ours.
    for variable in settings.SWITCH, settings.PRECISION:
        envs.environment_variables[variable] = partial(os.getenv, variable)
    logger.info_once("nibblemoe will run the FP4 routed experts of these kinds of checkpoint: %s.", ", ".join(CONFIGS))
