"""The LoRA layer for one stacked parameter of packed experts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners import lora

from nibblemoe.integrations.transformers.linears import NO_MERGE
from nibblemoe.kernels.spec import LowRank
from nibblemoe.layers.adapted import adaptable


class ParamWrapper(lora.ParamWrapper):
    """PEFT's own, with its tensors and their names. That one adds B A to the weights, and this hands A and B down.

    PEFT knows the class by its name.
    """

    takes_packed_experts = True

    def get_param(self) -> torch.nn.Parameter:
        if self.parameter_name is None:
            raise ValueError('name the experts\' matrices in target_parameters, such as "experts.down_proj"')
        adaptable(self.get_base_layer().packed)
        return self.get_base_layer().placeholder(self.parameter_name)

    def forward(self, x: torch.Tensor, *routing: Any, updates: tuple[Any, ...] = (), **keywords: Any) -> torch.Tensor:
        if keywords.pop("adapter_names", None) is not None:
            raise ValueError("adapters on experts serve a whole batch, so adapter_names cannot be used")
        return self.base_layer(x, *routing, updates=(*updates, *self.updates()), **keywords)

    def updates(self) -> Iterator[tuple[str, LowRank]]:
        """Of the active adapters, each with its GEMM."""
        stacking = self.get_base_layer().stacking
        gemm = stacking.parameters[self.parameter_name]
        for name in () if self.disable_adapters else self.active_adapters:
            if name in self.lora_A:
                a, b = stacking.unstack(self.lora_A[name].weight, self.lora_B[name].weight, stacking.reversed)
                yield gemm, LowRank(a, b, self.scaling[name], gemm == "up" and stacking.interleaved)

    def merge(self, *arguments: Any, **keywords: Any) -> None:
        raise RuntimeError(NO_MERGE)
